"""The settings as checkpoints, config.yaml and loggers get them: plain JSON without secrets."""

import re
import sys
from dataclasses import asdict, fields
from enum import Enum
from typing import Any

from ..redaction import HIDDEN, hide_in_command, hide_in_value, is_secret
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
        name: _plain(values[name], name, traits.is_secret)
        for name, traits in traits_of(config_class).items()
        if traits.is_stored and name in values
    }


def published_settings(config: TrainConfig) -> dict[str, Any]:
    """For model.safetensors, which people hand on: what the weights may need, and no more."""
    published = {}
    for name, value in stored_settings(config).items():
        traits = traits_of(type(config))[name]
        if traits.is_published or traits.describes_weights:
            published[name] = value
        elif traits.is_published is None and name not in TrainConfig.__dataclass_fields__:
            is_a_place = re.match(r"[/~]|\w+://", str(value))
            if (traits.changes_result or traits.shapes_export) and value != HIDDEN:
                published[name] = HIDDEN if is_a_place else value
    return published


def export_settings(config: TrainConfig) -> dict[str, Any]:
    """The stored settings that shape the final files alone."""
    traits, settings = traits_of(type(config)), stored_settings(config)
    return {name: settings[name] for name in settings if traits[name].shapes_export}


def stored_command(config: TrainConfig) -> list[str]:
    """The command line, without its secrets."""
    declared = {name: traits.is_secret for name, traits in traits_of(type(config)).items()}
    return hide_in_command(sys.argv, declared)


def _plain(value: Any, name: str, declared_secret: bool | None) -> Any:
    """`name` is that of the setting, or of the key, that `value` stands under."""
    if isinstance(value, dict):
        if declared_secret is None and is_secret(name, ""):
            declared_secret = True
        return {str(key): _plain(item, str(key), declared_secret) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, name, declared_secret) for item in value]
    hides = is_secret(name, value) if declared_secret is None else declared_secret
    if hides and value is not None and str(value):
        return HIDDEN
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Enum):
        return value.name
    return str(value) if declared_secret is False else hide_in_value(str(value))
