"""Identify a dataset by those parts of its samples that repeat when they are read twice.

This works whatever holds the data: a table, files, or a server. What does not repeat, such as a
randomly cropped picture, is left out.
"""

import hashlib
import math
import time
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ..checkpoint.fingerprints import changed_field
from ..data.batching import Fetcher, already_collated
from ..data.seeding import seed_generators
from ..redaction import hide_secrets
from .no_trace import reading_without_trace
from .sample_fields import fields_of

_MOST_SAMPLES = 256
_SAMPLES_AT_ONCE = 16
_MOST_FLOATS = 2**14
"""Of a larger array, an even spread counts."""


def identify_samples(dataset: Any, before: dict[str, Any] | None, seconds: float) -> dict[str, Any]:
    """More entries for a dataset's fingerprint. `before` is the one that it will be compared with.

    A new run reads as many samples as it can in `seconds`. A resumed run reads the same ones.
    """
    if hasattr(dataset, "fingerprint"):
        return {"is_declared": True}
    if isinstance(dataset, IterableDataset):
        return {}
    try:
        with reading_without_trace(dataset):
            return _repeating_fields(dataset, before or {}, seconds)
    except Exception:
        return {}  # Training reports a sample that cannot be read, if it gets there.


def _repeating_fields(dataset: Any, before: dict[str, Any], seconds: float) -> dict[str, Any]:
    count = min(len(dataset), before.get("samples_read", _MOST_SAMPLES))
    deadline = math.inf if "fields" in before else time.monotonic() + seconds / 2
    first, count = _read(dataset, count, "first", deadline)
    if "fields" in before and not changed_field(before["fields"], first):
        return {"samples_read": count, "fields": before["fields"]}
    second, _ = _read(dataset, count, "second", math.inf)
    fields = {name: first[name] for name in first if first[name] == second.get(name)}
    return {"samples_read": count, "fields": fields}


def _read(dataset: Any, count: int, reading: str, deadline: float) -> tuple[dict[str, Any], int]:
    """Each field's summary, and the number of samples that there was time for."""
    fetcher, indices = (
        Fetcher(dataset, already_collated, 0, "identity"),
        _spread(len(dataset), count),
    )
    summaries: dict[str, _Summary] = defaultdict(_Summary)
    seed_generators("identity", reading)
    done = 0
    while done < count and (done == 0 or time.monotonic() < deadline):
        portion = indices[done : done + _SAMPLES_AT_ONCE]
        samples = fetcher.read(0, portion)
        for sample in samples if isinstance(samples, list) else [samples]:
            for name, value in fields_of(sample, ""):
                summaries[name].add(value)
        done += len(portion)
    return {name: summary.result() for name, summary in summaries.items()}, done


def _spread(size: int, count: int) -> list[int]:
    """Different indices, of which any first few are spread over the whole dataset."""
    stride = max(1, round(0.618 * size))
    while math.gcd(stride, size) > 1:
        stride += 1
    return [number * stride % size for number in range(count)]


class _Summary:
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
        if isinstance(value, list | tuple):
            for item in value:
                self.add(item)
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
            self.add(array.reshape(-1).tolist())
        elif array.dtype.kind in "fc":
            spread = array.reshape(-1)[:: array.size // _MOST_FLOATS + 1].real.astype(np.float64)
            is_usual = np.abs(spread) < 1e30  # NaN, and the huge numbers that stand for a mask
            self._digest.update(is_usual.tobytes())
            spread = np.where(is_usual, spread, 0)
            self._weighted_sum += float(spread @ self._weights.uniform(-1, 1, spread.size))
            self._sum_of_squares += float(spread @ spread)
        else:
            self._digest.update(array.tobytes())
