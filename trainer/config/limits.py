"""Refuse a setting that is empty, too small, or so large that it would hang or crash a run."""

import dataclasses
import math
import typing
from typing import Any

from ..errors import TrainerError
from .train_config import TrainConfig

LARGEST_INTEGER = 2**63 - 1
LIMITS = {
    "num_workers": 1024,
    "timeout": 10**9,  # gloo counts in nanoseconds
    "seed": 2**64 - 1,
}
MOST_EPOCHS = 10**7
"""The steps of each epoch are counted before the first is taken."""


def require_at_least(config: TrainConfig, minimum: int, names: str) -> None:
    """Refuse any of the space-separated settings that is set and below the minimum."""
    for name in names.split():
        value = getattr(config, name)
        if value in (None, "auto"):
            continue
        if not math.isfinite(value) or value < minimum:
            raise TrainerError(f"--{name} must be at least {minimum}, not {value}.")


def require_at_most(config: TrainConfig, maximum: int, names: str) -> None:
    """Refuse any of the space-separated settings that is set and above the maximum."""
    for name in names.split():
        value = getattr(config, name)
        if value is not None and value > maximum:
            raise TrainerError(f"--{name} must be at most {maximum:,}, not {value}.")


def check_limits(config: TrainConfig, owner: type[TrainConfig] = TrainConfig) -> None:
    """Check the settings that `owner` has. Set in Python, a task's own may hold anything."""
    for field in dataclasses.fields(owner):
        name, value = field.name, getattr(config, field.name)
        if type(value) is int or (name in LIMITS and type(value) is float):
            require_at_most(config, LIMITS.get(name, LARGEST_INTEGER), name)
            if value < -LARGEST_INTEGER - 1:
                raise TrainerError(f"--{name} is too far below zero.")
    if (config.max_steps or LARGEST_INTEGER) > MOST_EPOCHS:
        require_at_most(config, MOST_EPOCHS, "max_epochs")


def refuse_empty(config: TrainConfig, owner: type[TrainConfig]) -> None:
    """The parser lets null through for any type. For a switch or clipping it means off."""
    hints = typing.get_type_hints(owner)
    for field in dataclasses.fields(owner):
        if getattr(config, field.name) is not None:
            continue
        if field.default is None or field.name == "max_grad_norm":
            continue
        options = (hints[field.name], *typing.get_args(hints[field.name]))
        if not any(option in (type(None), bool, Any) for option in options):
            raise TrainerError(f"--{field.name} is empty. Give it a value, or leave it out.")
