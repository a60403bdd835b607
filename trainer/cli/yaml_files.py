"""Read a YAML file of settings, and give each value the type of its setting."""

import types
import typing
from pathlib import Path
from typing import Any

import yaml

from ..errors import TrainerError


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(path.read_bytes(), Loader=_UniqueKeyLoader)
    except OSError as error:
        raise TrainerError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise TrainerError(f"{path} is not valid YAML in UTF-8 or UTF-16: {error}") from None
    if not isinstance(settings, dict | None):
        raise TrainerError(f"{path} must hold lines of the form `name: value`.")
    return settings or {}


def as_typed(value: Any, hint: Any) -> Any:
    """YAML reads a column called 2024 as a number, and one value is not a list."""
    if value is None:
        return [] if typing.get_origin(hint) is list else None
    if item := list_item(hint):
        return [as_typed(each, item) for each in (value if isinstance(value, list) else [value])]
    is_text = set(alternatives(hint)) <= {str, type(None)}
    return str(value) if is_text and type(value) in (int, float) else value


def alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def list_item(hint: Any) -> Any:
    lists = [option for option in alternatives(hint) if typing.get_origin(option) is list]
    return typing.get_args(lists[0])[0] if lists else None


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"{key} is set twice.")
        return super().construct_mapping(node, deep)
