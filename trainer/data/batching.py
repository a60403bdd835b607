"""From a global batch to the micro-batches that one rank runs: split first, assign second."""

import copy
import dataclasses
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch.utils.data._utils.signal_handling import _remove_worker_pids

from ..distributed.signals import STOP_SIGNALS, end_with_parent
from ..distributed.world import World
from .seeding import seed_generators

Collator = Callable[[Any], Any]
Request = tuple[int, int, dict[int, list[Any]]]
"""A step, its epoch, and the micro-batches to load, by index."""

SECONDS_FOR_WORKERS_TO_END = 5.0
WHOLE_BATCH = -1
"""In place of a micro-batch's index, for work that every rank does on all of a global batch."""


@dataclass(slots=True)
class GlobalBatch:
    """One step's samples, split into micro-batches. It is the same on every rank."""

    step: int
    epoch: int
    micro_batches: list[list[Any]]
    """Lists of indices, or of a stream's samples."""
    ends_epoch: bool = False
    stream_state: Any = None
    first_index: int = 0
    """An evaluation is one long step, loaded a round at a time. This is where the round begins."""
    unsorted: list[Any] | None = None
    """The same, as the sampler gave them. Micro-batches are sorted by length."""
    steps_in_epoch: int | None = None


class Term(NamedTuple):
    """One of several losses: what it counts in a micro-batch, and in the global batch."""

    weight: float
    total: float


@dataclass(slots=True)
class MicroBatch:
    batch: Any
    index: int
    """Its place in the global batch, which seeds it."""
    weight: float
    """Zero for padding, which only keeps this rank's collectives in line with the others'."""
    terms: dict[str, Term] | None = None
    counts_samples: bool = True


def split_batch(
    indices: list[Any], size: int, lengths: np.ndarray | None = None, tokens: int | None = None
) -> list[list[Any]]:
    """Split a global batch. Sorting by length leaves the update as it is and saves padding."""
    if lengths is None:
        return [indices[start : start + size] for start in range(0, len(indices), size)]
    chosen = np.asarray(indices)
    indices = chosen[np.argsort(-lengths[chosen].astype(np.int64), kind="stable")].tolist()
    parts, start = [], 0
    while start < len(indices):
        fitting = tokens // max(1, int(lengths[indices[start]])) if tokens else size
        parts.append(indices[start : start + max(1, min(size, fitting))])
        start += len(parts[-1])
    return parts


def assign_to_rank(count: int, rank: int, ranks: int) -> list[int]:
    """A rank's micro-batch in each round. An index of `count` or more calls for padding.

    The direction alternates, so that ranks get about equal tokens from sorted batches.
    """
    rounds = range(-(-count // ranks))
    return [n * ranks + (ranks - 1 - rank if n % 2 else rank) for n in rounds]


class Fetcher(Dataset):
    """Loads and collates micro-batches, here or in a loader worker, with the same result."""

    def __init__(self, dataset: Any, collate: Collator, seed: int, split: str) -> None:
        self.is_stream = isinstance(dataset, IterableDataset)
        self.dataset: Any = None if self.is_stream else dataset
        self.collate, self.seed, self.split = collate, seed, split
        self.epoch: int | None = None

    def fetch(self, step: int, epoch: int, index: int, items: list[Any]) -> Any:
        if epoch != self.epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        self.epoch = epoch
        seed_generators(self.seed, self.split, step, index)
        if self.is_stream:
            return self.collate(items)
        if hasattr(self.dataset, "__getitems__"):
            return self.collate(self.dataset.__getitems__(items))
        return self.collate([self.dataset[item] for item in items])

    def __getitem__(self, request: Request) -> dict[int, Any]:
        step, epoch, wanted = request
        return {index: self.fetch(step, epoch, index, items) for index, items in wanted.items()}


def load(
    global_batches: Iterable[GlobalBatch], fetcher: Fetcher, world: World, workers: int
) -> Generator[tuple[GlobalBatch, dict[int, Any]], None, None]:
    """Each global batch with this rank's real micro-batches, by index."""
    waiting: deque[GlobalBatch] = deque()

    def requests() -> Iterator[Request]:
        for batch in global_batches:
            waiting.append(batch)
            parts = batch.micro_batches
            mine = assign_to_rank(len(parts), world.data_rank, world.data_size)
            wanted = {batch.first_index + i: parts[i] for i in mine if i < len(parts)}
            yield batch.step, batch.epoch, wanted

    pin_memory = world.device.type != "cpu"
    loaded: Iterator[dict[int, Any]]
    if workers == 0 and not pin_memory:
        loaded = map(fetcher.__getitem__, requests())
    else:
        loader = DataLoader(
            fetcher,
            batch_size=None,
            sampler=requests(),
            collate_fn=already_collated,
            num_workers=workers,
            pin_memory=pin_memory,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        # Workers inherit the mask, so they outlive a signal to the group and feed the last step.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            loaded = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        for batches in loaded:
            yield waiting.popleft(), batches
    finally:
        # A traceback would keep the iterator, and so its workers, alive.
        if workers:
            _end_workers(loaded)


def _start_worker(_: int) -> None:
    end_with_parent()  # torch's own check runs between batches, so a stalled worker would stay


def _end_workers(iterator: Any) -> None:
    """torch would end a stalled worker with SIGTERM, which ours block, and wait for it at exit."""

    def kill() -> None:
        for worker in iterator._workers:
            worker.kill()

    if iterator._worker_pids_set:  # or torch would raise an error for the kill
        _remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    deadline = threading.Timer(SECONDS_FOR_WORKERS_TO_END, kill)
    deadline.start()
    try:
        iterator._shutdown_workers()
    finally:
        deadline.cancel()
        kill()


def already_collated(batch: Any) -> Any:
    """The collator for a dataset whose `__getitems__` returns a whole batch."""
    return batch


def to_device(batch: Any, device: torch.device) -> Any:
    """Move any nesting of dicts, tuples, lists, dataclasses and objects with `.to()`."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved: Any = copy.copy(batch) if hasattr(batch, "__setitem__") else {}
        for key, value in batch.items():
            moved[key] = to_device(value, device)
        return moved
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        moved = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(moved, field.name, to_device(getattr(batch, field.name), device))
        return moved
    return batch
