"""A stand-in for the user's dataset, through which check mode sees the samples being loaded."""

from collections.abc import Callable
from typing import Any


class DatasetWrapper:
    """Loads each micro-batch with `load(dataset, indices)`. In all else it acts as the dataset.

    That matters because the user's callbacks may read and set the dataset's attributes.
    """

    def __init__(self, dataset: Any, load: Callable[[Any, list[int]], Any]) -> None:
        vars(self).update(_wrapped=dataset, _load_micro_batch=load)

    def __getitems__(self, indices: list[int]) -> Any:
        return self._load_micro_batch(self._wrapped, indices)

    def __getitem__(self, index: int) -> Any:
        return self._wrapped[index]

    def __len__(self) -> int:
        return len(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapped"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._wrapped, name, value)


def loads_whole_micro_batches(dataset: object) -> bool:
    """Whether the dataset has torch's `__getitems__`, and so is not asked for single samples."""
    return hasattr(dataset, "__getitems__")
