"""Take a sample of any kind apart, into the fields that audits compare."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_DEPTH = 4
_LONGEST_TUPLE = 16
"""A longer list is one field, such as a text's tokens."""


def fields_of(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each array, number, text or long list inside a sample, with the way to it."""
    parts = _parts_of(value) if path.count(".") < _DEPTH else {}
    for name, part in parts.items():
        yield from fields_of(part, f"{path}.{name}")
    if parts:
        return
    if isinstance(value, str) and _is_path(value):
        value = os.path.basename(value)  # Each machine may keep its files elsewhere.
    yield path, np.asarray(value) if _is_array_like(value) else value


def _parts_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value)) if len(value) <= _LONGEST_TUPLE else {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, torch.Tensor) or _is_array_like(value):
        return {}
    # A private attribute may be a handle or a cache, which is each process's own.
    attributes = getattr(value, "__dict__", {})
    return {name: part for name, part in attributes.items() if not name.startswith("_")}


def _is_path(text: str) -> bool:
    if "/" not in text:
        return False
    return os.path.exists(text) or (os.path.isabs(text) and len(text.split()) == 1)


def _is_array_like(value: Any) -> bool:
    """PIL's picture, a row of pandas', or anything else but a tensor that NumPy can read."""
    kind = type(value)
    return hasattr(kind, "__array_interface__") or hasattr(kind, "to_numpy")
