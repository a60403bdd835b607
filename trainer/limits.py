"""Refuse a setting that is empty, or so large that it would hang or crash the start of a run."""

import dataclasses
import typing
from typing import Any

from .config import TrainConfig, field_default
from .errors import TrainerError

LARGEST_INTEGER = 2**63 - 1
LIMITS = {
    "num_workers": 1024,
    "timeout": 10**9,  # gloo counts in nanoseconds
    "seed": 2**64 - 1,
}
MOST_EPOCHS = 10**7
"""The steps of each epoch are counted before the first is taken."""

_MAY_BE_EMPTY = ("max_grad_norm",)
"""None has always meant off here, as it does for a switch."""


def check_limits(config: TrainConfig, of_task_too: bool = False) -> None:
    """In Python, a task's own settings may hold whatever its author likes."""
    for field in dataclasses.fields(config):
        name = field.name
        if not (of_task_too or name in TrainConfig.__dataclass_fields__):
            continue
        value, limit = getattr(config, name), LIMITS.get(name, LARGEST_INTEGER)
        if value is None and _needs_a_value(config, field):
            raise TrainerError(
                f"--{name} is empty. Give it a value, or leave it out for its default."
            )
        if type(value) is int or (name in LIMITS and type(value) is float):
            require_at_most(config, limit, name)
            if value < -LARGEST_INTEGER - 1:
                raise TrainerError(f"--{name} is too far below zero.")
    if (config.max_steps or LARGEST_INTEGER) > MOST_EPOCHS:
        require_at_most(config, MOST_EPOCHS, "max_epochs")


def require_at_most(config: TrainConfig, maximum: int, names: str) -> None:
    """Refuse any of the space-separated settings that is set and above the maximum."""
    for name in names.split():
        value = getattr(config, name)
        if value is not None and value > maximum:
            raise TrainerError(f"--{name} must be at most {maximum:,}, not {value}.")


def _needs_a_value(config: TrainConfig, field: dataclasses.Field) -> bool:
    if field.name in _MAY_BE_EMPTY:
        return False
    has_default = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
    if has_default and field_default(field) is None:
        return False
    owner = TrainConfig if field.name in TrainConfig.__dataclass_fields__ else type(config)
    hint = typing.get_type_hints(owner)[field.name]
    return not {type(None), bool, Any} & {hint, *typing.get_args(hint)}
