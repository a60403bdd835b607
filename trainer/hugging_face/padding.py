"""Outputs whose batches had different lengths, as a `compute_metrics` from transformers wants."""

from typing import Any

import numpy as np
import torch

from ..data.outputs import Outputs
from .loss import IGNORED_LABEL

_OF_THE_PADDED_TENSOR = {"argmax", "cpu", "flatten", "numpy", "reshape", "shape", "view"}
"""None of these adds up the padding with the values, as `mean` would."""


def padded_on_demand(outputs: Outputs) -> Outputs:
    return {name: Rows(value) if _is_ragged(value) else value for name, value in outputs.items()}


class Rows(list[torch.Tensor]):
    """A tensor for each sample. Used as one array, it is padded with -100."""

    def padded(self) -> torch.Tensor:
        shape = [max(sizes) for sizes in zip(*(row.shape for row in self), strict=True)]
        padded = self[0].new_full([len(self), *shape], IGNORED_LABEL)
        for target, row in zip(padded, self, strict=True):
            target[tuple(map(slice, row.shape))] = row
        return padded

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.padded().cpu().numpy(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_THE_PADDED_TENSOR:
            raise AttributeError(f"These rows differ in length, and so have no `{name}`.")
        return getattr(self.padded(), name)

    def __getitem__(self, index: Any) -> Any:
        is_of_a_tensor = isinstance(index, tuple) or getattr(index, "ndim", 0) > 0
        return self.padded()[index] if is_of_a_tensor else super().__getitem__(index)

    def __eq__(self, other: Any) -> Any:
        return self.padded() == torch.as_tensor(_padded(other))

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __gt__(self, other: Any) -> Any:
        return self.padded() > _padded(other)

    def __ge__(self, other: Any) -> Any:
        return self.padded() >= _padded(other)

    def __lt__(self, other: Any) -> Any:
        return self.padded() < _padded(other)

    def __le__(self, other: Any) -> Any:
        return self.padded() <= _padded(other)


def _padded(value: Any) -> Any:
    return value.padded() if isinstance(value, Rows) else value


def _is_ragged(value: Any) -> bool:
    if not isinstance(value, list) or not all(map(torch.is_tensor, value)):
        return False
    # A truth value has no room for -100.
    return len({row.ndim for row in value}) == 1 and value[0].dtype.is_signed
