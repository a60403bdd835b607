"""Find the tensors in whatever a block returns. Engines look only into tuples, lists and dicts."""

from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import nn


def map_tensors(
    value: Any, function: Callable[[torch.Tensor], torch.Tensor], depth: int = 0
) -> Any:
    """Replace each tensor that is part of a graph. Only tuples are not changed in place."""
    if isinstance(value, torch.Tensor):
        return function(value) if value.grad_fn is not None else value
    if depth > 6 or isinstance(value, nn.Module | type | str):
        return value

    def inner(item: Any) -> Any:
        return map_tensors(item, function, depth + 1)

    if isinstance(value, tuple):
        items = [inner(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, list | deque | MutableMapping):
        for key in list(value.keys() if isinstance(value, MutableMapping) else range(len(value))):
            if (new := inner(value[key])) is not value[key]:
                value[key] = new
        return value
    slots = getattr(type(value), "__slots__", ())
    for name in [*getattr(value, "__dict__", ()), *slots]:
        if (new := inner(old := getattr(value, name, None))) is not old:
            object.__setattr__(value, name, new)
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: dict[int, torch.Tensor] = {}
    map_tensors(value, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())
