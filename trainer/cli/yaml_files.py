"""Read a YAML file of settings, and give each value the type of its setting.

`yaml.safe_load` guesses types from the text: it would turn a column called 1.10 into 1.1, and 010
into 8. So PyYAML's safe loader only parses the file, and each value is made once its type is known.
"""

import datetime
import re
import types
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from ..errors import TrainerError

MOST_BYTES = 4 * 2**20
MOST_VALUES = 200_000
MOST_LEVELS = 32
MOST_DIGITS = 100

_TAG = "tag:yaml.org,2002:"
_LEADING_ZEROS = re.compile(r"^([-+]?)0+(?=\d+$)")
_TOO_DEEP = f"it is nested more than {MOST_LEVELS} deep"


class SettingsFile:
    def __init__(self, path: Path, shown_as: str) -> None:
        self.shown_as = shown_as
        self._nodes: dict[str, yaml.Node] = {}
        with self._naming_the_file():
            with path.open("rb") as file:
                content = file.read(MOST_BYTES + 1)
            if len(content) > MOST_BYTES:
                raise TrainerError(f"it is larger than {MOST_BYTES >> 20} MiB")
            root = _parse(content)
            if root is None or root.tag == _TAG + "null":
                return
            if not isinstance(root, yaml.MappingNode):
                raise TrainerError("it must hold lines of the form `name: value`")
            self._nodes = {key.value: node for key, node in _pairs(root)}

    @property
    def names(self) -> list[str]:
        return list(self._nodes)

    def value(self, name: str, hint: Any) -> Any:
        with self._naming_the_file():
            return _value(self._nodes[name], hint)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        path = self.shown_as
        try:
            yield
        except OSError as error:
            raise TrainerError(f"Cannot read the config file {path}: {error.strerror}.") from None
        except TrainerError as error:
            raise TrainerError(f"Cannot use the config file {path}: {error}.") from None
        except (yaml.YAMLError, ValueError, LookupError) as error:  # the last two from `!!float x`
            raise TrainerError(f"{path} is not valid YAML in UTF-8 or UTF-16: {error}") from None


def checked_flags(words: Sequence[str], hints: dict[str, Any]) -> list[str]:
    """jsonargparse reads a flag's value as YAML too, so the rules of a file hold for it."""
    checked = []
    hint: Any = Any
    for word in words:
        flag, text = "", word
        if word.startswith("--"):
            name, equals, text = word.partition("=")
            flag, hint = name + equals, hints.get(name[2:], Any)
        try:
            checked.append(flag + _checked_text(text, list_item(hint) or hint))
        except TrainerError as error:
            raise TrainerError(f"Cannot use the value {text[:40]}: {error}.") from None
    return checked


def alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def list_item(hint: Any) -> Any:
    """The type of a list's items, or None if the setting takes no list."""
    lists = [option for option in alternatives(hint) if typing.get_origin(option) is list]
    return typing.get_args(lists[0])[0] if lists else None


# From nodes to values


def _value(node: yaml.Node, hint: Any) -> Any:
    if node.tag == _TAG + "null":
        container = typing.get_origin(hint)
        return container() if container in (list, dict) else None
    if item_hint := list_item(hint):
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [_value(item, item_hint) for item in items]
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node, hint)
    if node.tag == _TAG + "seq":
        return [_value(item, _item_hint(hint)) for item in node.value]
    if node.tag == _TAG + "map":
        return {_scalar(key, Any): _value(item, _item_hint(hint)) for key, item in _pairs(node)}
    return SafeConstructor().construct_document(node)  # which refuses a tag that it does not know


def _scalar(node: yaml.Node, hint: Any) -> Any:
    text = node.value
    value: Any
    if node.tag == _TAG + "int" and _LEADING_ZEROS.match(text):
        value = int(text)  # YAML 1.1 would read 010 as octal
    elif node.tag == _TAG + "timestamp":
        value = _date_or_text(text)
    else:
        value = SafeConstructor().construct_document(node)
    if _takes_text(hint):
        return text
    # jsonargparse will read a string as YAML again, if the setting takes something else.
    return _checked_text(value, hint) if isinstance(value, str) else value


def _date_or_text(text: str) -> datetime.date | str:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:  # 2024-13-01 is a name
        return text


def _pairs(mapping: Any) -> list[tuple[yaml.Node, yaml.Node]]:
    """With what `<<` merges in ahead of the mapping's own pairs, which therefore win."""
    SafeConstructor().flatten_mapping(mapping)
    return mapping.value


def _item_hint(hint: Any) -> Any:
    """The X of `tuple[X, ...]` or `dict[K, X]`."""
    options = [option for option in alternatives(hint) if option is not type(None)]
    arguments = typing.get_args(options[0]) if len(options) == 1 else ()
    if len(arguments) != 2:
        return Any
    if arguments[1] is ...:
        return arguments[0]
    return Any if typing.get_origin(options[0]) is tuple else arguments[1]


def _takes_text(hint: Any) -> bool:
    return set(alternatives(hint)) <= {str, Path, type(None)}


def _checked_text(text: str, hint: Any) -> str:
    if _takes_text(hint):
        return text
    try:
        _parse(text)
    except yaml.YAMLError:  # then it is only text
        return text
    takes_number = int in alternatives(hint) or float in alternatives(hint)
    return _LEADING_ZEROS.sub(r"\1", text) if takes_number else text


# Parsing, within limits


def _parse(content: str | bytes) -> yaml.Node | None:
    try:
        root = yaml.compose(content, Loader=yaml.SafeLoader)
    except RecursionError:
        raise TrainerError(_TOO_DEEP) from None
    if root is None:
        return None
    # A few lines of aliases can stand for billions of values, so the count stops early.
    for count, node in enumerate(_written_out(root, parents=()), 1):
        if count > MOST_VALUES:
            raise TrainerError(f"with its aliases written out, it has over {MOST_VALUES:,} values")
        if node.tag == _TAG + "int" and len(node.value) > MOST_DIGITS:
            raise TrainerError(f"a number has over {MOST_DIGITS} digits")
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
    return root


def _written_out(node: yaml.Node, parents: tuple[yaml.Node, ...]) -> Iterator[yaml.Node]:
    """Every node, once for each place where it or an alias of it stands."""
    if node in parents:
        raise TrainerError("an alias stands inside what it names")
    if len(parents) >= MOST_LEVELS:
        raise TrainerError(_TOO_DEEP)
    yield node
    children = []
    if isinstance(node, yaml.SequenceNode):
        children = node.value
    elif isinstance(node, yaml.MappingNode):
        children = [part for pair in node.value for part in pair]
    for child in children:
        yield from _written_out(child, (*parents, node))


def _check_keys(mapping: yaml.MappingNode) -> None:
    """PyYAML would keep the last of two values without a word."""
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.YAMLError("a list or a mapping cannot be a name.")
        if key.value in seen:
            raise TrainerError(f"{key.value} is set twice")
        seen.add(key.value)
