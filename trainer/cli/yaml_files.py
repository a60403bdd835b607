"""Read a YAML file of settings, and give each value the type of its setting."""

import datetime
import re
import types
import typing
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ..errors import TrainerError

MOST_BYTES, MOST_VALUES, MOST_LEVELS, MOST_DIGITS = 4 * 2**20, 200_000, 32, 100
_LEADING_ZEROS = re.compile(r"^([-+]?)0+(?=\d+$)")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise TrainerError(f"it is larger than {MOST_BYTES >> 20} MiB")
        settings = yaml.load(content, Loader=_Loader)
    except OSError as error:
        raise TrainerError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except TrainerError as error:
        raise TrainerError(f"Cannot use the config file {path}: {error}.") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:  # the last two from `!!float x`
        raise TrainerError(f"{path} is not valid YAML in UTF-8 or UTF-16: {error}") from None
    if not isinstance(settings, dict | None):
        raise TrainerError(f"{path} must hold lines of the form `name: value`.")
    settings = settings or {}
    # These are looked at before the task, and so the type of every setting, is known.
    for name in settings.keys() & {"task", "mode", "output_dir", "init_from", "resume_from"}:
        settings[name] = as_typed(settings[name], str)
        if not isinstance(settings[name], str | None):
            raise TrainerError(f"In {path}: {name} takes one name, not a list or a mapping.")
    return settings


def as_typed(value: Any, hint: Any) -> Any:
    """YAML reads a column called 1.10 as a number, and one value is not a list."""
    origin, options = typing.get_origin(hint), set(alternatives(hint)) - {type(None)}
    if value is None:
        return origin() if origin in (list, dict) else None
    if item := list_item(hint):
        return [as_typed(each, item) for each in (value if isinstance(value, list) else [value])]
    inner = typing.get_args(next(iter(options))) if len(options) == 1 else ()
    if isinstance(value, list):
        return [as_typed(each, inner[0] if inner[1:] == (...,) else Any) for each in value]
    if isinstance(value, dict):
        item = inner[1] if len(inner) == 2 else Any
        return {_unwrapped(key): as_typed(each, item) for key, each in value.items()}
    if options <= {str, Path}:
        return _as_written(value)
    return _checked_text(value, hint) if isinstance(value, str) else _unwrapped(value)


def checked_flags(words: Sequence[str], hints: dict[str, Any]) -> list[str]:
    """The parser reads a flag's value as YAML too, so the rules of a file hold for it."""
    checked, hint = [], Any
    for word in words:
        flag = ""
        if word.startswith("--"):
            name, equals, word = word.partition("=")
            flag, hint = name + equals, hints.get(name[2:], Any)
        checked.append(flag + _checked_text(word, list_item(hint) or hint))
    return checked


def alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def list_item(hint: Any) -> Any:
    lists = [option for option in alternatives(hint) if typing.get_origin(option) is list]
    return typing.get_args(lists[0])[0] if lists else None


def _checked_text(text: str, hint: Any) -> str:
    options = set(alternatives(hint))
    if options <= {str, Path, type(None)}:
        return text
    try:
        with suppress(yaml.YAMLError):  # then it is only text
            yaml.compose(text, Loader=_Loader)
    except TrainerError as error:
        raise TrainerError(f"Cannot use the value {text[:40]}: {error}.") from None
    return _LEADING_ZEROS.sub(r"\1", text) if options & {int, float} else text


class _Int(int):
    text: str


class _Float(float):
    text: str


class _Bool(int):
    text: str


_WITH_TEXT: dict[type, Any] = {int: _Int, float: _Float, bool: _Bool}
"""Values that remember an unusual spelling, for a setting that turns out to be text."""


def _as_written(value: Any) -> Any:
    if type(value) in _WITH_TEXT:
        return str(value).lower()
    return str(value) if isinstance(value, datetime.date) else getattr(value, "text", value)


def _unwrapped(value: Any) -> Any:
    return next((kind(value) for kind, own in _WITH_TEXT.items() if type(value) is own), value)


class _Loader(yaml.SafeLoader):
    """Counts what aliases stand for while it reads, as a few lines of them can mean billions."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._level = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}
        """The values and levels in each node that has been read to its end."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        self._level += 1
        _require(self._level <= MOST_LEVELS, f"it is nested more than {MOST_LEVELS} deep")
        node: Any = super().compose_node(parent, index)
        self._level -= 1
        if is_alias:
            _require(node in self._sizes, "an alias stands inside what it names")
            return node
        parts = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            parts = [part for pair in parts for part in pair]
        values = 1 + sum(self._sizes[part][0] for part in parts)
        levels = 1 + max((self._sizes[part][1] for part in parts), default=0)
        self._sizes[node] = values, levels
        is_small = max(values, len(self._sizes)) <= MOST_VALUES
        _require(is_small, f"with its aliases written out, it has over {MOST_VALUES:,} values")
        _require(levels <= MOST_LEVELS, f"it is nested more than {MOST_LEVELS} deep")
        if node.tag.endswith(":int"):
            _require(len(node.value) <= MOST_DIGITS, f"a number has over {MOST_DIGITS} digits")
        if isinstance(node, yaml.MappingNode):
            keys = Counter(str(key.value) for key, _ in node.value)
            for key, count in keys.items():
                if count > 1:
                    raise yaml.YAMLError(f"{key} is set twice.")
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        text = node.value
        if node.tag.endswith(":timestamp") and isinstance(text, str):
            with suppress(ValueError):  # 2024-13-01 is a name
                if len(text) == len("2024-01-31"):
                    return datetime.date.fromisoformat(text)
            return text
        value = super().construct_object(node, deep)
        if type(value) not in _WITH_TEXT or text == _as_written(value):
            return value
        if type(value) is int and _LEADING_ZEROS.match(text):
            value = int(text)  # YAML 1.1 would read 010 as octal
        value = _WITH_TEXT[type(value)](value)
        value.text = text
        return value


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise TrainerError(fault)
