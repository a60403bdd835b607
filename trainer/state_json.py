"""Strict JSON for state that holds more than JSON does: tuples, NaN, arrays, number keys."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .errors import TrainerError


def dumps(state: Any) -> str:
    return json.dumps(_encode(state, "state"), indent=1, allow_nan=False)


def loads(text: str | bytes) -> Any:
    return json.loads(text, object_hook=_decode)


def _encode(value: Any, place: str) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if isinstance(value, complex):
        return {"$complex": _encode([value.real, value.imag], place)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [_encode(item, place) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _encode(item, f"{place}.{key}") for key, item in value.items()}
        return {"$dict": _encode([list(pair) for pair in value.items()], place)}
    if isinstance(value, torch.Tensor | np.ndarray) and str(value.dtype) != "object":
        kind = "$tensor" if isinstance(value, torch.Tensor) else "$array"
        return {kind: [_encode(value.tolist(), place), str(value.dtype).removeprefix("torch.")]}
    raise TrainerError(
        f"Cannot store {place}: a {type(value).__name__} is not JSON, and checkpoints hold no "
        "pickles. Turn it into numbers, strings, lists and dicts."
    )


def _decode(fields: dict[str, Any]) -> Any:
    match fields:
        case {"$float": text}:
            return float(text)
        case {"$complex": parts}:
            return complex(*parts)
        case {"$tuple": items}:
            return tuple(items)
        case {"$dict": pairs}:
            return dict(pairs)
        case {"$tensor": [values, dtype]}:
            return torch.tensor(values, dtype=getattr(torch, dtype))
        case {"$array": [values, dtype]}:
            return np.array(values, dtype=dtype)
    return fields
