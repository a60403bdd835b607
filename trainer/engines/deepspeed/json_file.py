"""Read a DeepSpeed JSON file: keep the keys that act, drop the harmless ones, refuse any other."""

import difflib
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import TrainerError
from ...messages import notice
from .keys import ACTING, FLAG_FOR_SECTION, IGNORED, OFF_VALUES, ZERO, ZERO_3_FEATURES

Values = dict[str, Any]
"""JSON values, by dotted path."""

_KNOWN = {*ACTING, *IGNORED, *OFF_VALUES}
_SECTIONS = {path.rpartition(".")[0] for path in _KNOWN if "." in path}
_COMMENT_PREFIXES = ("_", "#", "//", "$", "comment")
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def read(file: str) -> Values:
    """All that the file sets. A key that acts has a value of its own type, or "auto"."""
    try:
        settings = json.loads(Path(file).read_bytes(), object_hook=_without_nulls)
    except (OSError, ValueError) as error:
        raise TrainerError(f"Cannot read --deepspeed_config {file}: {error}") from None
    if not isinstance(settings, dict):
        raise TrainerError(f"--deepspeed_config {file} must hold a JSON object.")
    values: Values = {}
    for written_path, value in _flatten(file, settings):
        path = _full_name(written_path)
        if path in values:
            raise TrainerError(f"{file} sets {path} twice, under two names. Remove one.")
        if path in ACTING and value != "auto":
            value = _convert(file, path, value, ACTING[path].type)
        values[path] = value
    return values


def keep_acting(file: str, values: Values, stage: int) -> Values:
    """The values that act under this ZeRO stage. Any other gets a notice or is refused."""
    acting, ignored, of_other_stages = {}, [], []
    for path, value in values.items():
        if path in ACTING and stage in ACTING[path].stages:
            acting[path] = value
        elif path in ACTING or (path in ZERO_3_FEATURES and stage != 3):
            if value != "auto":
                of_other_stages.append(path)
        elif path in OFF_VALUES:
            if not _is_off(file, path, value):
                raise _unsupported(file, path)
        elif path in IGNORED:
            if value == "auto":
                raise cannot_be_auto(file, path)
            ignored.append(path)
        elif path.rpartition(".")[0] in IGNORED:
            ignored.append(path)
        elif value != {}:
            raise _unsupported(file, path)
    if ignored:
        notice(
            f"{file}: no effect from {', '.join(ignored)}: DeepSpeed only partitions, gathers and "
            "reduces here. The trainer's flags decide the rest: see docs/scaling.md."
        )
    if of_other_stages:
        notice(
            f"{file}: no effect from {', '.join(of_other_stages)}: ZeRO-{stage} does not use it."
        )
    return acting


def cannot_be_auto(file: str | None, path: str) -> TrainerError:
    return TrainerError(
        f'{file}: no flag decides {path}, so it cannot be "auto". Give it a value or remove it.'
    )


def _without_nulls(section: dict[str, Any]) -> dict[str, Any]:
    """A file writes null to say that it leaves a key out."""
    return {name: value for name, value in section.items() if value is not None}


def _flatten(file: str, section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        path = prefix + name
        if path.startswith(_COMMENT_PREFIXES):
            continue
        if path not in _SECTIONS:
            yield path, value
        elif isinstance(value, dict):
            yield from _flatten(file, value, f"{path}.")
        else:
            raise TrainerError(f"{file}: {path} must be an object, not {json.dumps(value)}.")


def _full_name(path: str) -> str:
    """DeepSpeed also takes the keys of ZeRO-3 without their `stage3_`."""
    with_prefix = path.replace(ZERO, f"{ZERO}stage3_")
    return with_prefix if with_prefix in _KNOWN else path


def _convert(file: str, path: str, written: Any, kind: type) -> Any:
    """As leniently as DeepSpeed, which also takes "true", "1000" and 5e8."""
    value = written
    if isinstance(value, str):
        if kind is str:
            return value
        with suppress(ValueError):
            value = json.loads(value.lower())
    if kind is bool and value in (True, False):
        return bool(value)
    is_number = type(value) in (int, float) and math.isfinite(value)
    if kind in (int, float) and is_number and kind(value) == value:
        return kind(value)
    raise TrainerError(f"{file}: {path} must be {_TYPE_NAMES[kind]}, not {json.dumps(written)}.")


def _is_off(file: str, path: str, written: Any) -> bool:
    off = OFF_VALUES[path]
    value = _convert(file, path, written, type(off))
    if isinstance(value, str):
        value = value.lower()
    return value == off


def _unsupported(file: str, path: str) -> TrainerError:
    if path in FLAG_FOR_SECTION:
        remedy = f"Remove it, and use {FLAG_FOR_SECTION[path]}."
    elif path in OFF_VALUES:
        remedy = f"Remove it, or set it to {json.dumps(OFF_VALUES[path])}."
    elif similar := _similar_key(path):
        remedy = f"Did you mean {similar}? If not, remove it."
    else:
        remedy = "Remove it."
    return TrainerError(
        f"{file}: the trainer supports no key {path}. {remedy} docs/scaling.md lists the "
        "keys under which the update stays that of a plain loop."
    )


def _similar_key(path: str) -> str | None:
    """Compares the last parts only, so that it also finds a key that is in the wrong section."""
    by_name = {known.rpartition(".")[2]: known for known in sorted(_KNOWN | _SECTIONS)}
    matches = difflib.get_close_matches(path.rpartition(".")[2], by_name, n=1, cutoff=0.8)
    return by_name[matches[0]] if matches else None
