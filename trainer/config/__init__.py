"""The settings. train_config.py lists them, and run/settings.py merges them for a launch."""

from .directions import better_direction, usual_direction
from .fields import field_default, setting, traits_of
from .limits import require_at_least
from .origins import chosen_names, fill_in, with_setting
from .stored import (
    default_settings,
    export_settings,
    published_settings,
    stored_command,
    stored_settings,
)
from .train_config import BACKEND_SETTINGS, UNSPLIT, SamplerName, SchedulerName, TrainConfig

__all__ = [
    "BACKEND_SETTINGS",
    "UNSPLIT",
    "SamplerName",
    "SchedulerName",
    "TrainConfig",
    "better_direction",
    "chosen_names",
    "default_settings",
    "export_settings",
    "field_default",
    "fill_in",
    "published_settings",
    "require_at_least",
    "setting",
    "stored_command",
    "stored_settings",
    "traits_of",
    "usual_direction",
    "with_setting",
]
