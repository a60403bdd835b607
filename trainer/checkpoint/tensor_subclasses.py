"""Optimizer state in tensor subclasses, as 8-bit optimizers keep it, to plain tensors and back.

A checkpoint names the class, and is never the cause of an import: the optimizer has made that.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..errors import TrainerError
from ..torch_internals import tree_map_only

_CLASS = "tensor_subclass"


def flattened(state: Mapping[str, Any]) -> dict[str, Any]:
    """A subclass's tensor under `name` becomes a description, and its parts under `name.part`."""
    flat: dict[str, Any] = {}
    for name, value in state.items():
        if not is_subclass(value):
            flat[name] = value
            continue
        described: dict[str, Any] = {_CLASS: _name_of(type(value))}
        if hasattr(value, "__tensor_flatten__"):
            parts, context = value.__tensor_flatten__()
            inner = {f"{name}.{part}": getattr(value, part) for part in parts}
            described["parts"] = list(parts)
            described["context"] = tree_map_only(torch.dtype, str, context)
            described["layout"] = [tuple(value.shape), value.stride()]
        else:
            inner = {f"{name}.data": value.as_subclass(torch.Tensor)}
        flat |= {name: described, **flattened(inner)}
    return flat


def rebuild(state: dict[str, Any]) -> None:
    """Undo `flattened`, in place."""
    names = [name for name, value in state.items() if isinstance(value, dict) and _CLASS in value]
    # A part may be of a subclass too, so the longest names come first.
    for name in sorted(names, key=len, reverse=True):
        described = state[name]
        subclass: Any = _find_class(described[_CLASS])
        if "parts" in described:
            inner = {part: state.pop(f"{name}.{part}") for part in described["parts"]}
            context = tree_map_only(str, _as_dtype_if_one, described["context"])
            state[name] = subclass.__tensor_unflatten__(inner, context, *described["layout"])
        else:
            state[name] = state.pop(f"{name}.data").as_subclass(subclass)


def is_subclass(value: object) -> bool:
    return isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, nn.Parameter)


def _as_dtype_if_one(text: str) -> str | torch.dtype:
    found = vars(torch).get(text.removeprefix("torch.")) if text.startswith("torch.") else None
    return found if isinstance(found, torch.dtype) else text


def _name_of(subclass: type) -> str:
    return f"{subclass.__module__}.{subclass.__qualname__}"


def _find_class(name: str) -> type:
    for subclass in _subclasses_of(torch.Tensor):
        if _name_of(subclass) == name:
            return subclass
    raise TrainerError(
        f"The optimizer's saved state is of the class {name}, which this program has not "
        "imported. Import it, in the version that the run began with."
    )


def _subclasses_of(base: type) -> Iterator[type]:
    subclasses: list[type] = base.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses_of(subclass)
