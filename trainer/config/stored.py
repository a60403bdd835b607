"""The settings as checkpoints, config.yaml and loggers get them: plain JSON without secrets."""

from dataclasses import asdict, fields
from enum import Enum
from typing import Any

from ..errors import hide_secrets
from .fields import field_default, has_default, traits_of
from .train_config import TrainConfig


def stored_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings that describe the run, and not just one launch of it."""
    traits = traits_of(type(config))
    return {name: _plain(value) for name, value in asdict(config).items() if traits[name].is_stored}


def default_settings(config_class: type[TrainConfig]) -> dict[str, Any]:
    """Like `stored_settings`. A field without a default has None."""
    traits = traits_of(config_class)
    defaults = {}
    for field in fields(config_class):
        if traits[field.name].is_stored:
            defaults[field.name] = _plain(field_default(field)) if has_default(field) else None
    return defaults


def portable_settings(config: TrainConfig) -> dict[str, Any]:
    """The stored settings that hold on any machine, for model.safetensors."""
    traits, settings = traits_of(type(config)), stored_settings(config)
    return {name: settings[name] for name in settings if not traits[name].is_per_machine}


def export_settings(config: TrainConfig) -> dict[str, Any]:
    """The stored settings that shape the final files alone."""
    traits, settings = traits_of(type(config)), stored_settings(config)
    return {name: settings[name] for name in settings if traits[name].shapes_export}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Enum):
        return value.name
    return hide_secrets(str(value))
