"""Read a DeepSpeed JSON file, and treat each of its keys as keys.py says."""

import difflib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import TrainerError
from ...messages import notice
from .keys import ALIASES, KEYS, ignored

_SECTIONS = {path.rpartition(".")[0] for path in KEYS} | {
    path for path, key in KEYS.items() if key.type is dict
}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def read(file: str) -> dict[str, Any]:
    """The values by dotted path. Each is of a known key, and of that key's type or "auto"."""
    try:
        settings = json.loads(Path(file).read_bytes())
    except (OSError, ValueError) as error:
        raise TrainerError(f"Cannot read --deepspeed_config {file}: {error}") from None
    if not isinstance(settings, dict):
        raise TrainerError(f"--deepspeed_config {file} must hold a JSON object.")
    values: dict[str, Any] = {}
    for written, value in _flatten(settings):
        path = ALIASES.get(written, written)
        if path in values:
            raise TrainerError(f"{file} sets {path} twice, under two names. Remove one.")
        values[path] = _checked(file, path, value)
    return values


def effective(file: str | None, values: dict[str, Any], stage: int) -> dict[str, Any]:
    """Those that have an effect under this ZeRO stage. Any other gets a notice or a refusal."""
    kept, dropped = {}, defaultdict(list)
    for path, value in values.items():
        name = _entry_of(path) or path
        key = KEYS.get(name, ignored(object, "it is a comment"))
        if value == {}:
            key = ignored(dict, "it is empty")
        elif stage not in key.stages:
            if value == "auto":
                continue
            key = ignored(key.type, f"ZeRO-{stage} does not use it")
        if key.treatment in ("passed", "checked"):
            kept[path] = value
        elif key.treatment == "ignored":
            if value == "auto" and key.type not in (dict, object):
                raise cannot_be_auto(file, [path])
            dropped[key.reason].append(name)
        elif (value.lower() if isinstance(value, str) else value) != key.harmless:
            raise TrainerError(f'Remove "{name}" from {file}: {key.reason}.')
    for reason, names in dropped.items():
        notice(f"{file}: no effect from {', '.join(dict.fromkeys(names))}: {reason}.")
    return kept


def cannot_be_auto(file: str | None, paths: list[str]) -> TrainerError:
    return TrainerError(
        f'{file}: no flag decides {", ".join(paths)}, so it cannot be "auto". Give it a value or '
        "remove it."
    )


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict) and value and prefix + name in _SECTIONS:
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None:  # null is how a file says that it leaves a key out
            yield prefix + name, value


def _entry_of(path: str) -> str | None:
    section = path.rpartition(".")[0]
    if path in KEYS:
        return path
    return section if section in KEYS and KEYS[section].type is dict else None


def _checked(file: str, path: str, value: Any) -> Any:
    if path in _SECTIONS:
        if value != {}:
            raise TrainerError(f"{file}: {path} must be an object, not {json.dumps(value)}.")
        return value
    if path not in KEYS:
        if _entry_of(path) or path.startswith(("_", "#", "//", "$", "comment")):
            return value
        name = path.rpartition(".")[2]
        known = {each.rpartition(".")[2]: each for each in [*KEYS, *_SECTIONS]}
        hints = [f" Did you mean {known[n]}?" for n in difflib.get_close_matches(name, known, 1)]
        raise TrainerError(f"{file}: DeepSpeed has no key {path}.{''.join(hints)}")
    key, given = KEYS[path], value
    if value == "auto" or key.type is object or (key.type is str and isinstance(value, str)):
        return value
    if isinstance(value, str):  # DeepSpeed takes "true" and "1000" too
        with suppress(ValueError):
            value = json.loads(value.lower())
    if key.type is bool and value in (True, False):
        return bool(value)
    is_number = type(value) in (int, float) and math.isfinite(value)
    if key.type in (int, float) and is_number and key.type(value) == value:
        return key.type(value)
    raise TrainerError(f"{file}: {path} must be {_TYPE_NAMES[key.type]}, not {json.dumps(given)}.")
