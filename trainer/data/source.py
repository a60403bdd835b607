"""What the training and the evaluation ask of anything that global batches come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from .batching import GlobalBatch

Samples = tuple[list[Any], bool, Callable[[], Any] | None]
"""Indices or samples; whether they end the epoch; and what gives a stream's position as JSON."""


class Source(ABC):
    count: int | None = None
    """Of the batches in the epoch that is being read, if that is known."""

    @abstractmethod
    def steps_in(self, epoch: int) -> int | None: ...

    @abstractmethod
    def batches(self, epoch: int, start: int, state: Any) -> Iterator[Samples]:
        """The epoch's, after the first `start`. `state` is the position that came with those."""

    def deliver(self, batch: GlobalBatch) -> None:
        """Once a batch is split: get each rank its micro-batches, unless all have them already."""


def set_epoch(owner: Any, epoch: int) -> None:
    if hasattr(owner, "set_epoch"):
        owner.set_epoch(epoch)
