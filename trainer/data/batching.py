"""From a global batch to the micro-batches that one rank runs: split first, assign second."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from ..distributed.world import World
from ..errors import TrainerError
from .loss_weights import LossWeight, Terms, exchange_weights
from .seeding import seed_generators

Collator = Callable[[Any], Any]
Request = tuple[int, int, dict[int, list[Any]]]
"""A step, its epoch, and the micro-batches to load, by index."""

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
    micro_batch_size: int = 1
    """The most samples that a micro-batch may hold."""
    most_micro_batches: int | None = None
    """If set, micro-batches grow past that size where there would be more of them than this."""
    held_by_all: int | None = None
    """If set, only so many micro-batches are whole on every rank. Of the rest, it has its own."""


@dataclass(slots=True)
class MicroBatch:
    batch: Any
    index: int
    """Its place in the global batch, which seeds it."""
    weight: float
    """Zero for padding, which only keeps this rank's collectives in line with the others'."""
    total_weight: float
    """Of all the global batch's micro-batches."""
    share: float
    """What its loss is multiplied by, so that all ranks' gradients add up to the batch's."""
    terms: Terms | None = None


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


def size_for(samples: int, size: int, most_micro_batches: int | None) -> int:
    return max(size, -(-samples // most_micro_batches)) if most_micro_batches else size


def assign_to_rank(count: int, rank: int, ranks: int) -> list[int]:
    """A rank's micro-batch in each round. An index of `count` or more calls for padding.

    The direction alternates, so that ranks get about equal tokens from sorted batches.
    """
    rounds = range(-(-count // ranks))
    return [n * ranks + (ranks - 1 - rank if n % 2 else rank) for n in rounds]


class RecordStream(IterableDataset):
    """A stream whose batches hold records, which become samples only where they are loaded."""

    def sample_of(self, record: Any, seed: int | None, epoch: int) -> Any:
        raise NotImplementedError


class Fetcher(Dataset):
    """Loads and collates micro-batches, here or in a loader worker, with the same result."""

    def __init__(self, dataset: Any, collate: Collator, seed: int, split: str) -> None:
        self.is_stream = isinstance(dataset, IterableDataset)
        self.dataset: Any = None if self.is_stream else dataset
        self._records = dataset if isinstance(dataset, RecordStream) else None
        self.collate, self.seed, self.split = collate, seed, split
        self.epoch: int | None = None

    def fetch(self, step: int, epoch: int, index: int, items: list[Any]) -> Any:
        return self.collate(self.read_seeded(step, epoch, index, items))

    def read_seeded(self, step: int, epoch: int, index: int, items: list[Any]) -> Any:
        self._set_epoch(epoch)  # This may draw, and so comes before the seed.
        seed_generators(self.seed, self.split, step, index)
        return self.read(epoch, items)

    def read(self, epoch: int, items: list[Any]) -> Any:
        """What the collator is given."""
        self._set_epoch(epoch)
        if self._records is not None:
            return [self._records.sample_of(record, self.seed, epoch) for record in items]
        if self.is_stream:
            # A collator may take fields out of a sample, which padding or an audit needs again.
            return [copy.copy(item) if isinstance(item, Mapping) else item for item in items]
        if hasattr(self.dataset, "__getitems__"):
            return self.dataset.__getitems__(items)
        return [self.dataset[item] for item in items]

    def _set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        self.epoch = epoch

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

    pin_memory = world.device.type != "cpu" and torch.accelerator.is_available()
    if workers == 0 and not pin_memory:
        loaded = (fetcher[request] for request in requests())
    else:
        from .workers import load_ahead

        loaded = load_ahead(fetcher, requests(), workers, pin_memory)
    try:
        for micro_batches in loaded:
            yield waiting.popleft(), micro_batches
    finally:
        loaded.close()
        if isinstance(global_batches, Generator):
            global_batches.close()  # Its source may have processes of its own.


def load_epochs(
    epochs: Iterable[Iterable[GlobalBatch]], fetcher: Fetcher, world: World, workers: int
) -> Generator[tuple[GlobalBatch, dict[int, Any]], None, None]:
    """Each epoch gets new workers, which see what a callback has done to the dataset before it."""
    for global_batches in epochs:
        yield from load(global_batches, fetcher, world, workers)


class LoadedBatch:
    """A global batch as one rank has it: its own micro-batches, and everyone's weights."""

    def __init__(
        self,
        global_batch: GlobalBatch,
        loaded: dict[int, Any],
        fetcher: Fetcher,
        world: World,
        loss_weight: LossWeight | None,
        syncs_batch_norm: bool = False,
    ) -> None:
        self.global_batch = global_batch
        self.fetcher = fetcher
        self.world = world
        self.size = sum(map(len, global_batch.micro_batches))
        self._loaded = loaded
        self.loss_weight = loss_weight
        self._syncs_batch_norm = syncs_batch_norm
        self._weighted: list[MicroBatch] | None = None

    def by_loss_weight(self) -> list[MicroBatch]:
        """This rank's micro-batches, or none at all if the global batch has no targets.

        `loss_weight` is called only now, as a batch that is only generated from may lack targets.
        """
        if self._weighted is None:
            self._weighted = self._with_weights(self.loss_weight)
        return self._weighted

    def by_samples(self) -> list[MicroBatch]:
        """This rank's micro-batches, each weighted by its number of samples."""
        if not self.size:
            raise TrainerError("step.with_samples was given no samples, so there are no outputs.")
        return self._with_weights(None)

    def of_other_samples(self, samples: list[Any], number: int) -> "LoadedBatch":
        """`number` tells these from the step's other samples, for the collator's seeds."""
        step, epoch = self.global_batch.step, self.global_batch.epoch
        size, most = self.global_batch.micro_batch_size, self.global_batch.most_micro_batches
        parts = split_batch(list(range(len(samples))), size_for(len(samples), size, most))
        batch = GlobalBatch(step, epoch, parts, micro_batch_size=size, most_micro_batches=most)
        fetcher = Fetcher(samples, self.fetcher.collate, self.fetcher.seed, f"samples {number}")
        own = assign_to_rank(len(parts), self.world.data_rank, self.world.data_size)
        loaded = fetcher[step, epoch, {index: parts[index] for index in own if index < len(parts)}]
        return LoadedBatch(
            batch, loaded, fetcher, self.world, self.loss_weight, self._syncs_batch_norm
        )

    def _with_weights(self, loss_weight: LossWeight | None) -> list[MicroBatch]:
        weights: list[float] = list(map(len, self.global_batch.micro_batches))
        terms = None
        if loss_weight is not None and weights:
            weights, terms = exchange_weights(len(weights), self._loaded, loss_weight, self.world)
        total = sum(weights)
        if not total:
            return []
        if self.global_batch.held_by_all is not None and not all(weights):
            self._gather_items()
        if self._syncs_batch_norm and not all(weights):
            return self._without_empty_micro_batches(weights).by_loss_weight()

        micro_batches = []
        for index in assign_to_rank(len(weights), self.world.data_rank, self.world.data_size):
            if index in self._loaded and weights[index] > 0:
                source, weight, batch = index, weights[index], self._loaded[index]
            else:
                weight = 0
                source, batch = self._padding(weights)
            micro = MicroBatch(batch, index, weight, total, weight / total)
            micro.terms = terms[source] if terms else None
            micro_batches.append(micro)
        return micro_batches

    def _gather_items(self) -> None:
        """Where a micro-batch has no targets, its rank may have to run another rank's."""
        parts = self.global_batch.micro_batches
        for share in self.world.all_gather({index: parts[index] for index in self._loaded}):
            for index, items in share.items():
                parts[index] = items

    def _without_empty_micro_batches(self, weights: list[float]) -> "LoadedBatch":
        """One without targets cannot run, but BatchNorm must see its samples. Others take them."""
        batch, world = self.global_batch, self.world
        weighted = list(zip(batch.micro_batches, weights, strict=True))
        parts = [list(part) for part, weight in weighted if weight]
        others = [item for part, weight in weighted if not weight for item in part]
        for number, item in enumerate(others):
            parts[number % len(parts)].append(item)
        own = assign_to_rank(len(parts), world.data_rank, world.data_size)
        wanted = {index: parts[index] for index in own if index < len(parts)}
        loaded = self.fetcher[batch.step, batch.epoch, wanted]
        merged = dataclasses.replace(batch, micro_batches=parts, held_by_all=None)
        return LoadedBatch(merged, loaded, self.fetcher, world, self.loss_weight)

    def _padding(self, weights: list[float]) -> tuple[int, Any]:
        """The index and a copy of a micro-batch with targets, since zero times NaN is NaN."""
        with_targets = [index for index, weight in enumerate(weights) if weight > 0]
        at_hand = [index for index in with_targets if index in self._loaded]
        if at_hand:
            return at_hand[-1], copy.deepcopy(self._loaded[at_hand[-1]])
        batch, index = self.global_batch, with_targets[-1]
        return index, self.fetcher.fetch(batch.step, batch.epoch, index, batch.micro_batches[index])


def already_collated(batch: Any) -> Any:
    """The collator for a dataset whose `__getitems__` returns a whole batch."""
    return batch


def to_device(batch: Any, device: torch.device) -> Any:
    """Move any nesting of dicts, tuples, lists, dataclasses and objects with `.to()`."""
    if isinstance(batch, torch.Tensor):
        # A GPU's later work waits for a copy to it. Nothing would wait for a copy to the host.
        return batch.to(device, non_blocking=device.type != "cpu")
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
