"""The differences between two records, each with the size that rounding could explain."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .record import Record, TensorKey

# Rounding is about 1e-7 of a weight, and 1e-5 of a gradient or an update. A fault is far above.
_SHARE_OF_VALUE = 2e-6
_SHARE_OF_CHANGE = 1e-3
_TIMES_THE_DRIFT = 10


class Gap(NamedTuple):
    kind: str
    """gradient, weight, buffer or metric."""
    name: str
    place: str
    """For the user, such as "step 1, parameter head.bias, gradient"."""
    size: float
    allowed: float

    @property
    def is_too_large(self) -> bool:
        is_within_limit = math.isfinite(self.size) and self.size <= self.allowed
        return not is_within_limit


def exact_gaps(run: Record, reference: Record) -> list[Gap]:
    """For two runs that must have the same bits."""
    return [gap._replace(allowed=0.0) for gap in _gaps(run, reference)]


def gaps_within_rounding(run: Record, reference: Record, drift: list[Gap]) -> list[Gap]:
    """For two runs that add up in different orders.

    `drift` is how far a run moved when noise of the size of rounding was added to its gradients.
    """
    drift_at = {gap.place: gap.size for gap in drift}
    gaps = []
    for gap in _gaps(run, reference):
        allowed = gap.allowed + _TIMES_THE_DRIFT * drift_at.get(gap.place, 0.0)
        gaps.append(gap._replace(allowed=allowed))
    return gaps


def _gaps(run: Record, reference: Record) -> list[Gap]:
    return [*_tensor_gaps(run, reference), *_metric_gaps(run, reference)]


def _tensor_gaps(run: Record, reference: Record) -> Iterator[Gap]:
    largest_norm: dict[tuple[int, str], float] = defaultdict(float)
    for (step, _, kind), tensor in reference.tensors.items():
        largest_norm[step, kind] = max(largest_norm[step, kind], _norm(tensor))

    for key in reference.tensors | run.tensors:
        step, name, kind = key
        expected = reference.tensors.get(key)
        size = _distance(run.tensors.get(key), expected)
        if kind.startswith("gradient"):
            # A gradient whose true value is zero is all rounding, on the scale of the others.
            allowed = _SHARE_OF_CHANGE * _norm(expected)
            allowed += _SHARE_OF_VALUE * largest_norm[step, kind]
        else:
            # Three steps move a weight little, so its change is the scale on which a fault shows.
            change = _distance(expected, reference.tensors.get(TensorKey(0, name, kind)))
            if change == math.inf:  # A buffer may have changed its shape.
                change = _norm(expected)
            allowed = _SHARE_OF_CHANGE * change + _SHARE_OF_VALUE * _norm(expected)
        what = f"buffer {name}" if kind == "buffer" else f"parameter {name}, {kind}"
        yield Gap(kind.split()[0], name, f"step {step}, {what}", size, allowed)


def _metric_gaps(run: Record, reference: Record) -> Iterator[Gap]:
    for place, expected in reference.metrics.items():
        if not math.isfinite(expected):
            continue
        size = abs(run.metrics.get(place, math.inf) - expected) / max(1.0, abs(expected))
        name = place.partition(", ")[2]
        yield Gap("metric", name, place, size, _SHARE_OF_CHANGE)


def _norm(tensor: torch.Tensor | None) -> float:
    """Of the finite elements."""
    if tensor is None:
        return 0.0
    return tensor.nan_to_num(nan=0, posinf=0, neginf=0).double().norm().item()


def _distance(first: torch.Tensor | None, second: torch.Tensor | None) -> float:
    """A missing tensor counts as zeros, since an unused parameter has no gradient."""
    if first is None or second is None:
        return _norm(first) + _norm(second)
    if first.shape != second.shape:
        return math.inf
    if not torch.equal(first.isfinite(), second.isfinite()):
        return math.inf
    return _norm(first - second)
