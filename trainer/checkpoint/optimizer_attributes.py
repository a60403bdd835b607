"""State that an optimizer keeps outside `state`: a counter, slow weights, or an inner optimizer."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

_TORCHS_OWN = ("defaults", "state", "param_groups", "_opt_called")


def attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    """Those that can hold state, and are not just other names for torch's own."""
    shared = (optimizer.defaults, optimizer.state, optimizer.param_groups)
    kinds = (int, float, list, tuple, deque, dict, torch.Tensor, Optimizer)
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, kinds)
        and not (name in _TORCHS_OWN or name.startswith("_optimizer_"))
        and not any(value is each for each in shared)
    }


def pack(value: Any, name_of: Callable[[Any], str | None], files: list[torch.Tensor]) -> Any:
    """For JSON: a parameter becomes its name, and another tensor its place in `files`."""
    if isinstance(value, torch.Tensor):
        if name := name_of(value):
            return ("$parameter", name)
        files.append(value)
        return ("$file", len(files) - 1, value.device.type == "cpu")
    if isinstance(value, Optimizer):
        groups = [{k: v for k, v in group.items() if k != "params"} for group in value.param_groups]
        return (
            "$optimizer",
            pack([dict(value.state), groups, attributes_of(value)], name_of, files),
        )
    if isinstance(value, deque):
        return ("$deque", pack(list(value), name_of, files), value.maxlen)
    if isinstance(value, dict):
        return {
            pack(key, name_of, files): pack(item, name_of, files) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [pack(item, name_of, files) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def unpack(
    packed: Any, built: Any, parameter: Callable[[str], Any], file: Callable[..., Any]
) -> Any:
    """`built` is what the new optimizer has in that place. An optimizer or a dict is filled in."""
    match packed:
        case ("$parameter", str(name)):
            return parameter(name)
        case ("$file", int(place), bool(is_on_cpu)):
            return file(place, is_on_cpu)
        case ("$deque", items, length):
            return deque(unpack(items, None, parameter, file), length)
        case ("$optimizer", [state, groups, attributes]):
            built.state.update(unpack(state, None, parameter, file))
            for group, values in zip(built.param_groups, groups, strict=False):
                # The schedule has restored the rate, if these are the outer optimizer's groups.
                values = {key: value for key, value in values.items() if key != "lr"}
                group.update(unpack(values, None, parameter, file))
            unpack(attributes, vars(built), parameter, file)
            return built
        case dict():
            filled = built if isinstance(built, dict) else {}
            for key, item in packed.items():
                key = unpack(key, None, parameter, file)
                filled[key] = unpack(item, filled.get(key), parameter, file)
            return filled
        case list() | tuple():
            olds = built if isinstance(built, list | tuple) else ()
            parts = (
                unpack(item, olds[place] if place < len(olds) else None, parameter, file)
                for place, item in enumerate(packed)
            )
            return type(packed)(parts)
    return packed
