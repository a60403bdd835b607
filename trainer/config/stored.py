"""The settings as checkpoints, config.yaml and loggers get them: plain JSON without secrets."""

import sys
from dataclasses import asdict, fields
from enum import Enum
from typing import Any

from ..redaction import HIDDEN, hide_in_command, hide_in_value, is_named_like_a_secret
from .fields import field_default, has_default, traits_of
from .train_config import TrainConfig


def stored_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings that describe the run, and not just one launch of it."""
    return as_stored(type(config), asdict(config))


def default_settings(config_class: type[TrainConfig]) -> dict[str, Any]:
    """Like `stored_settings`. A field without a default has None."""
    defaults = {
        field.name: field_default(field) if has_default(field) else None
        for field in fields(config_class)
    }
    return as_stored(config_class, defaults)


def as_stored(config_class: type[TrainConfig], values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _plain(values[name], bool(traits.is_secret))
        for name, traits in traits_of(config_class).items()
        if traits.is_stored and name in values
    }


def published_settings(config: TrainConfig) -> dict[str, Any]:
    """For model.safetensors, which people hand on. It needs no paths, names or secrets."""
    traits, settings = traits_of(type(config)), stored_settings(config)
    return {
        name: value
        for name, value in settings.items()
        if traits[name].is_published and value != HIDDEN
    }


def export_settings(config: TrainConfig) -> dict[str, Any]:
    """The stored settings that shape the final files alone."""
    traits, settings = traits_of(type(config)), stored_settings(config)
    return {name: settings[name] for name in settings if traits[name].shapes_export}


def stored_command(config: TrainConfig) -> list[str]:
    """The command line, without its secrets."""
    secret_flags = [name for name, traits in traits_of(type(config)).items() if traits.is_secret]
    return hide_in_command(sys.argv, secret_flags)


def _plain(value: Any, is_secret: bool) -> Any:
    if isinstance(value, dict):
        return {
            str(key): _plain(item, is_secret or is_named_like_a_secret(str(key)))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item, is_secret) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Enum):
        return value.name
    text = str(value)
    return HIDDEN if is_secret and text else hide_in_value(text)
