"""Which of a stored run's settings a launch takes over. The fields' traits decide."""

import contextlib
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..config import TrainConfig, default_settings, traits_of
from ..errors import TrainerError
from ..redaction import HIDDEN
from ..store.path import Location
from .find_weights import Weights, is_same_path


@dataclass(frozen=True)
class InitialSettings:
    """Settings without a checkpoint. `of` has those that a training takes from `init_from`."""

    path: Location
    stored_settings: dict[str, Any]
    left_at_default: tuple[str, ...] = ()

    @classmethod
    def of(cls, weights: Weights, config_class: type[TrainConfig]) -> "InitialSettings":
        names = [name for name, each in traits_of(config_class).items() if each.describes_weights]
        stored = weights.stored_settings
        return cls(weights.path, {name: stored[name] for name in names if name in stored})


Saved = Weights | InitialSettings


def inherited_values(
    saved: Saved,
    config_class: type[TrainConfig],
    current: Mapping[str, Any],
    chosen: Mapping[str, Any],
    mode: str,
    backend: str,
) -> dict[str, Any]:
    """The saved values that replace those in `current`, each in its field's own type.

    `current` is in stored form. `chosen` has the values that the user gave.
    """
    stored = saved.stored_settings
    if stored and not isinstance(saved, InitialSettings):
        stored = values_in_older_runs(config_class) | stored
    left_out = _left_out(saved, config_class, chosen, mode, backend)
    values = {}
    for name in current:
        if name not in stored or name in left_out:
            continue
        if not is_same_value(stored[name], current[name]):
            values[name] = as_declared(config_class, name, stored[name])
    return values


def values_in_older_runs(config_class: type[TrainConfig]) -> dict[str, Any]:
    traits = traits_of(config_class).items()
    return {name: each.in_older_runs for name, each in traits if each.in_older_runs is not None}


def would_drop_samples(
    saved: Saved, config_class: type[TrainConfig], chosen: Mapping[str, Any], mode: str
) -> list[str]:
    """The settings that, if inherited, would leave samples out of this evaluation or prediction."""
    names = ["max_eval_batches"] if mode == "eval" else []
    path = chosen.get(f"{mode}_data")
    known = [saved.stored_settings.get(f"{split}_data") for split in ("train", "eval", "predict")]
    if path and not any(is_same_path(path, each) for each in known):
        names += [name for name, traits in traits_of(config_class).items() if traits.describes_file]
    return names


def is_same_value(first: Any, second: Any) -> bool:
    """An object is stored as text, with an address that differs from launch to launch."""
    texts = {re.sub(r" at 0x\w+", "", repr(each)) for each in (first, second)}
    return first == second or len(texts) == 1


def _left_out(
    saved: Saved,
    config_class: type[TrainConfig],
    chosen: Mapping[str, Any],
    mode: str,
    backend: str,
) -> set[str]:
    stored = saved.stored_settings
    names = set(chosen)
    for name, traits in traits_of(config_class).items():
        if not traits.is_inherited or stored.get(name) == HIDDEN:
            names.add(name)
        if traits.is_per_machine and mode == "train":
            names.add(name)
        if traits.backends and backend not in traits.backends:
            names.add(name)
        if traits.alternative_to and (name in chosen or traits.alternative_to in chosen):
            names |= {name, traits.alternative_to}
        if traits.qualifies and traits.qualifies in chosen:
            before = stored.get(traits.qualifies)
            if before and before != chosen[traits.qualifies]:
                names.add(name)

    if mode == "train":
        names.add("micro_batch_size")  # micro_batch_size.py has the rule for keeping it
        # To edit a default in the program is to change the setting.
        defaults = default_settings(config_class)
        names |= {name for name in saved.left_at_default if stored[name] != defaults.get(name)}
    else:
        names |= {"init_from", "resume_from"}
        names |= set(would_drop_samples(saved, config_class, chosen, mode))
    return names


def as_declared(config_class: type[TrainConfig], name: str, value: Any) -> Any:
    """From JSON back to the field's own type, such as a tuple, a Path or an Enum."""
    if value is None or isinstance(value, int | float):
        return value
    from jsonargparse import ArgumentError, ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    with contextlib.suppress(ArgumentError, NameError, TypeError, ValueError):
        parser.add_argument("--value", type=typing.get_type_hints(config_class)[name])
        return parser.parse_object({"value": value}).value
    raise TrainerError(f"The checkpoint's {name}, {value}, cannot be read back. Give it again.")
