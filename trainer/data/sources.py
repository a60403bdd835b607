"""Where global batches come from: a sampler over an indexed dataset, or a stream."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from ..config import TrainConfig
from ..distributed.world import World
from ..errors import TrainerError
from ..progress import Progress
from .batching import GlobalBatch, size_for, split_batch
from .samplers import (
    DistributedBucketSampler,
    DistributedLengthGroupedSampler,
    EpochSampler,
    PlainSampler,
    TokenBudgetSampler,
)
from .seeding import seed_generators
from .sharded.stream import ShardedStream
from .source import Samples, Source, set_epoch
from .streams import StreamSource


def check_dataset(dataset: Any, split: str) -> None:
    where = f'build_dataset("{split}")'
    if isinstance(dataset, DataLoader):
        raise TrainerError(
            f"{where} returned a DataLoader, but the trainer makes the batches. Return its "
            "dataset here, its batch sampler from build_sampler, and its collate_fn from "
            "build_collator."
        )
    if isinstance(dataset, IterableDataset):
        return
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TrainerError(
            f"{where} returned {type(dataset).__name__}. It must return a list, an object with "
            "__len__ and __getitem__, or an IterableDataset."
        )
    if len(dataset) == 0:
        raise TrainerError(f"The {split} dataset is empty: {where} returned no samples.")
    lengths = getattr(dataset, "lengths", None)
    if lengths is not None and len(lengths) != len(dataset):
        raise TrainerError(
            f"The {split} dataset has {len(dataset)} samples but {len(lengths)} `lengths`."
        )


def lengths_of(dataset: Any) -> np.ndarray | None:
    lengths = None if isinstance(dataset, IterableDataset) else getattr(dataset, "lengths", None)
    return None if lengths is None else np.asarray(lengths)


def sampler_from_flags(dataset: Any, config: TrainConfig) -> EpochSampler:
    sampler = _named_sampler(dataset, config)
    sampler.drop_last = config.drop_last
    if not config.global_batch_tokens and not len(sampler):
        raise TrainerError(
            f"--drop_last leaves no batch: there are {len(dataset)} samples, and "
            f"--global_batch_size is {config.global_batch_size}."
        )
    return sampler


def _named_sampler(dataset: Any, config: TrainConfig) -> PlainSampler:
    lengths, size, seed = lengths_of(dataset), config.global_batch_size, config.seed
    shuffle = config.sampler == "random"
    if config.sampler in ("random", "sequential") and not config.global_batch_tokens:
        return PlainSampler(len(dataset), size, shuffle=shuffle, seed=seed)
    if lengths is None:
        flag = (
            "--global_batch_tokens" if config.global_batch_tokens else f"--sampler {config.sampler}"
        )
        raise TrainerError(f"{flag} needs a dataset with a `lengths` attribute.")
    if config.global_batch_tokens:
        return TokenBudgetSampler(lengths, config.global_batch_tokens, shuffle=shuffle, seed=seed)
    # As one replica, because the trainer assigns the micro-batches to ranks.
    if config.sampler == "bucket":
        return DistributedBucketSampler(lengths, size, 1, 0, seed=seed)
    return DistributedLengthGroupedSampler(lengths, size, 1, 0, seed=seed)


class SampledSource(Source):
    """Global batches of indices. Skipping to a position loads nothing."""

    def __init__(self, build_sampler: Callable[[], Any], config: TrainConfig) -> None:
        self.build_sampler, self.config = build_sampler, config
        self._is_at_position = False
        self._start_over()

    def _start_over(self) -> None:
        seed_generators(self.config.seed, "sampler")
        self.sampler = self.build_sampler()

    def steps_in(self, epoch: int) -> int | None:
        if not hasattr(self.sampler, "__len__"):
            return len(self._listed(epoch))
        set_epoch(self.sampler, epoch)
        return len(self.sampler)

    def batches(self, epoch: int, start: int, state: Any) -> Iterator[Samples]:
        if isinstance(self.sampler, EpochSampler):
            self.sampler.set_epoch(epoch)
            count, batches = len(self.sampler), self.sampler.batches_from(start)
        else:
            if not self._is_at_position:
                # It may have a generator of its own, which must come to where it stood.
                self._start_over()
                for earlier in range(epoch):
                    self._listed(earlier)
                self._is_at_position = True
            listed = self._listed(epoch)
            count, batches = len(listed), iter(listed[start:])
        self.count = count
        for number, indices in enumerate(batches, start + 1):
            yield indices, number == count, None

    def _listed(self, epoch: int) -> list[list[int]]:
        """Another sampler may draw from the global generators, so draw its whole epoch at once."""
        seed_generators(self.config.seed, "sampler", epoch)
        sampler = self.build_sampler() if isinstance(self.sampler, Iterator) else self.sampler
        set_epoch(sampler, epoch)
        # It may be endless. One batch past the run's end tells that the epoch goes on.
        limit = self.config.max_steps and self.config.max_steps + 1
        try:
            batches = [
                list(map(operator.index, batch)) for batch in itertools.islice(sampler, limit)
            ]
        except TypeError as error:
            raise TrainerError(
                "build_sampler must yield lists of indices, one list per step. Wrap a sampler of "
                f"single indices in torch.utils.data.BatchSampler. ({error})"
            ) from error
        if not all(batches):
            raise TrainerError("The sampler yielded an empty batch.")
        return batches


def source_of_stream(
    stream: Any, batch_size: int, config: TrainConfig, world: World, is_training: bool
) -> Source:
    drop_last = is_training and config.drop_last
    if not isinstance(stream, ShardedStream):
        return StreamSource(stream, batch_size, config.seed, drop_last)
    from .sharded.source import ShardedSource

    return ShardedSource(stream, batch_size, config, world, is_training)


class TrainingData:
    """The run's whole sequence of steps, from any position."""

    def __init__(
        self, dataset: Any, build_sampler: Callable[[Any], Any], config: TrainConfig, world: World
    ) -> None:
        self.dataset, self.config = dataset, config
        self.lengths = lengths_of(dataset)
        self.most_micro_batches: int | None = None
        """For BatchNorm, which sees the whole batch only with one micro-batch on each rank."""
        self.source: Source
        if isinstance(dataset, IterableDataset):
            if config.sampler not in ("random", "sequential") or config.global_batch_tokens:
                raise TrainerError(
                    "A stream is read in its own order, so a length-aware --sampler and "
                    "--global_batch_tokens cannot apply. Use an indexed dataset."
                )
            if config.overfit_batches:
                raise TrainerError("--overfit_batches needs an indexed dataset, not a stream.")
            if (config.eval_every_epochs or 1) % 1 and not hasattr(dataset, "__len__"):
                raise TrainerError(
                    "A fraction of an epoch needs the stream's __len__. Use --eval_every."
                )
            size = config.global_batch_size
            self.source = source_of_stream(dataset, size, config, world, is_training=True)
        else:
            self.source = SampledSource(lambda: build_sampler(dataset), config)
        if config.micro_batch_tokens and self.lengths is None:
            raise TrainerError("--micro_batch_tokens needs a dataset with a `lengths` attribute.")
        self._overfitted: list[list[int]] = []
        if config.overfit_batches:
            first = SampledSource(lambda: build_sampler(dataset), config).batches(0, 0, None)
            self._overfitted = [each[0] for each in itertools.islice(first, config.overfit_batches)]
        self.max_epochs = config.max_epochs or (None if config.max_steps else 1)
        self.total_steps = self.count_steps()

    @property
    def is_ragged(self) -> bool:
        """A corpus's billions of equal lengths are one number, broadcast, and are not searched."""
        lengths = self.lengths
        return lengths is not None and any(lengths.strides) and lengths.min() < lengths.max()

    def count_steps(self, step_offset: int = 0) -> int | None:
        """None for a stream of unknown length that runs to its end."""
        if self.max_epochs is None or self.source.steps_in(0) is None:
            return self.config.max_steps
        total, limit = step_offset, self.config.max_steps or float("inf")
        for epoch in range(self.max_epochs):
            total += self.source.steps_in(epoch) or 0
            if total >= limit:
                return self.config.max_steps
        return total

    def is_complete(self, step: int, epoch: int) -> bool:
        return step >= (self.config.max_steps or np.inf) or epoch >= (self.max_epochs or np.inf)

    def epochs(self, progress: Progress) -> Iterator[Iterator[GlobalBatch]]:
        """The batches that are left. `progress` must have passed one epoch before the next."""
        start, state = progress.batches_in_epoch, progress.stream_state
        while not self.is_complete(progress.step, progress.epoch):
            yield self._batches_of(progress.step, progress.epoch, start, state)
            start, state = 0, None

    def _batches_of(self, step: int, epoch: int, start: int, state: Any) -> Iterator[GlobalBatch]:
        step_before = step
        for items, ends_epoch, state_after in self.source.batches(epoch, start, state):
            if self._overfitted:
                items = self._overfitted[step % len(self._overfitted)]
            step += 1
            yield self._split(GlobalBatch(step, epoch, [], ends_epoch, state_after), items)
            if self.is_complete(step, epoch):
                return
        if step == step_before:
            raise TrainerError(
                f"The train dataset is empty in epoch {epoch}, from batch {start} on. A stream "
                "or sampler must begin again each time that it is iterated."
            )

    def _split(self, batch: GlobalBatch, items: list[Any]) -> GlobalBatch:
        assert isinstance(self.config.micro_batch_size, int)
        batch.steps_in_epoch = self.source.count
        if batch.step in self.config.skip_steps:
            return batch  # It has no micro-batches, so nothing is loaded for it.
        batch.unsorted = items
        batch.micro_batch_size = self.config.micro_batch_size
        batch.most_micro_batches = self.most_micro_batches
        size = size_for(len(items), batch.micro_batch_size, self.most_micro_batches)
        batch.micro_batches = split_batch(items, size, self.lengths, self.config.micro_batch_tokens)
        if not isinstance(self.source, SampledSource):
            self.source.deliver(batch)
        return batch
