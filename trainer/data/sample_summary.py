"""A few numbers for each field of some samples, by which those samples are known again."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..redaction import hide_secrets
from .sample_fields import fields_of

_MOST_FLOATS = 2**14
"""Of a larger array, an even spread counts."""
_ROUNDING = 1e-5

Summary = dict[str, list[Any]]
"""For each field: a hash, a weighted sum of its floats, and their norm."""


def summarize(samples: Iterable[Any]) -> Summary:
    fields: dict[str, _FieldSummary] = defaultdict(_FieldSummary)
    for sample in samples:
        for name, value in fields_of(sample, "sample"):
            fields[name].add(value)
    return {name: field.result() for name, field in fields.items()}


def changed_fields(before: Summary, now: Summary) -> list[str]:
    """Of those that both have."""
    changed = []
    for name in sorted(before.keys() & now.keys()):
        (digest, weighted_sum, norm), (other_digest, other_sum, _) = before[name], now[name]
        if digest != other_digest or abs(weighted_sum - other_sum) > _ROUNDING * norm:
            changed.append(name)
    return changed


class _FieldSummary:
    """Of one field in all the samples.

    Another machine may round a computed float differently. So floats are not hashed, but added
    up with fixed weights, and two such sums are compared with a tolerance.
    """

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._weights = np.random.RandomState(0)  # NumPy keeps this one's numbers fixed.
        self._weighted_sum = self._sum_of_squares = 0.0

    def add(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_nested:
                return
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        if isinstance(value, list | tuple) and all(type(item) in (int, float) for item in value):
            self._add_array(np.asarray(value))
        elif isinstance(value, list | tuple):
            for item in value:
                for _, field in fields_of(item, ""):
                    self.add(field)
        elif isinstance(value, np.ndarray | np.generic | float):
            self._add_array(np.asarray(value))
        elif isinstance(value, str | bytes | int | None):
            # A link may be signed anew for each launch.
            text = hide_secrets(value) if isinstance(value, str) and "://" in value else value
            self._digest.update(ascii(text).encode())

    def result(self) -> list[Any]:
        return [self._digest.hexdigest()[:16], self._weighted_sum, math.sqrt(self._sum_of_squares)]

    def _add_array(self, array: np.ndarray) -> None:
        self._digest.update(str(array.shape).encode())
        if array.dtype.kind == "O":
            for item in array.flat:
                self.add(str(item) if isinstance(item, int) else [item])
        elif array.dtype.kind in "fc":
            spread = array.reshape(-1)[:: array.size // _MOST_FLOATS + 1].real.astype(np.float64)
            is_usual = np.abs(spread) < 1e30  # NaN, and the huge numbers that stand for a mask
            self._digest.update(is_usual.tobytes())
            # On this scale, a column of large numbers does not drown the others.
            spread = np.arcsinh(np.where(is_usual, spread, 0))
            self._weighted_sum += float(spread @ self._weights.uniform(-1, 1, spread.size))
            self._sum_of_squares += float(spread @ spread)
        else:
            self._digest.update(array.tobytes())
