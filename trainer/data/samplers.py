"""Batch samplers. The trainer uses them for global batches; each also works in a plain loop:

loader = DataLoader(dataset, batch_sampler=sampler)
for epoch in range(epochs):
    sampler.set_epoch(epoch)
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from ..errors import TrainerError
from .seeding import derive_seed

Lengths = Sequence[int] | np.ndarray


class EpochSampler(Sampler[list[int]], ABC):
    """Batches that depend on the seed and the epoch alone, and can start in mid-epoch."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    @abstractmethod
    def __len__(self) -> int:
        """The number of batches in the current epoch."""

    @abstractmethod
    def batches_from(self, start: int) -> Iterator[list[int]]:
        """The current epoch's batches, without the first `start`."""

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches_from(0)

    def _generator(self) -> np.random.RandomState:
        # Unlike Generator's, this class's numbers are frozen: a run resumes under any NumPy.
        return np.random.RandomState(derive_seed(self.seed, "sampler", self.epoch))


class PlainSampler(EpochSampler):
    """Batches of one size, shuffled or in order. The last may be short."""

    drop_last = False

    def __init__(self, size: int, batch_size: int, *, shuffle: bool = True, seed: int = 0) -> None:
        super().__init__(seed)
        if batch_size < 1:
            raise TrainerError(f"batch_size must be at least 1, not {batch_size}.")
        self.size, self.batch_size, self.shuffle = size, batch_size, shuffle

    def __len__(self) -> int:
        return self.size // self.batch_size if self.drop_last else -(-self.size // self.batch_size)

    def _order(self) -> np.ndarray:
        return self._generator().permutation(self.size) if self.shuffle else np.arange(self.size)

    def batches_from(self, start: int) -> Iterator[list[int]]:
        order, size = self._order(), self.batch_size
        return (order[n * size : (n + 1) * size].tolist() for n in range(start, len(self)))


class TokenBudgetSampler(PlainSampler):
    """Batches of as many samples as fit in `tokens`. A longer sample is a batch by itself."""

    def __init__(
        self, lengths: Lengths, tokens: int, *, shuffle: bool = True, seed: int = 0
    ) -> None:
        super().__init__(len(lengths), 1, shuffle=shuffle, seed=seed)
        self.lengths, self.tokens = np.asarray(lengths), tokens

    def _batches(self) -> list[np.ndarray]:
        order = self._order()
        totals = np.concatenate([[0], np.cumsum(self.lengths[order])])
        batches, start = [], 0
        while start < len(order):
            fitting = int(np.searchsorted(totals, totals[start] + self.tokens, side="right")) - 1
            batches.append(order[start : max(fitting, start + 1)])
            start += len(batches[-1])
        return batches

    def __len__(self) -> int:
        return len(self._batches())

    def batches_from(self, start: int) -> Iterator[list[int]]:
        return (batch.tolist() for batch in self._batches()[start:])


class _LengthAwareSampler(PlainSampler):
    def __init__(self, lengths: Lengths, batch_size: int, *, seed: int = 0) -> None:
        super().__init__(len(lengths), batch_size, seed=seed)
        self.lengths = np.asarray(lengths)
        if self.lengths.ndim != 1 or not (self.lengths >= 0).all():
            raise TrainerError("lengths must hold one number, not below 0, for each sample.")

    @abstractmethod
    def _group(self, shuffled: np.ndarray) -> np.ndarray:
        """Reorder shuffled indices so that neighbours have similar lengths."""

    def _order(self) -> np.ndarray:
        generator = self._generator()
        shuffled = generator.permutation(self.size)
        whole = self.size - self.size % self.batch_size
        if whole == 0:
            return shuffled
        # The short batch stays last, so the longest sample must not be in it.
        for position in np.flatnonzero(shuffled[whole:] == self.lengths.argmax()) + whole:
            shuffled[0], shuffled[position] = shuffled[position], shuffled[0]
        batches = self._group(shuffled[:whole]).reshape(-1, self.batch_size)
        order = generator.permutation(len(batches))
        # With the longest batch first, a run that will not fit in memory fails at once.
        longest = np.flatnonzero(batches.ravel() == self.lengths.argmax())[0] // self.batch_size
        order = np.concatenate([[longest], order[order != longest]])
        return np.concatenate([batches[order].ravel(), shuffled[whole:]])


class LengthGroupedSampler(_LengthAwareSampler):
    """Shuffle, sort by length within groups of `group_size` batches, and shuffle the batches."""

    def __init__(
        self, lengths: Lengths, batch_size: int, *, group_size: int = 100, seed: int = 0
    ) -> None:
        super().__init__(lengths, batch_size, seed=seed)
        self.group_size = group_size

    def _group(self, shuffled: np.ndarray) -> np.ndarray:
        # At least two groups, or a small dataset would have the same batches in every epoch.
        batches = len(shuffled) // self.batch_size
        span = self.batch_size * max(1, min(self.group_size, -(-batches // 2)))
        keys = _narrow(self.lengths)[shuffled]
        for start in range(0, len(shuffled), span):
            group = slice(start, start + span)
            shuffled[group] = shuffled[group][np.argsort(keys[group], kind="stable")]
        return shuffled


class _RankShare(PlainSampler):
    """Shares every global batch among the ranks, which all get the same number of batches."""

    num_replicas: int
    rank: int

    def _find_ranks(self, num_replicas: int | None, rank: int | None) -> int:
        joined = dist.is_available() and dist.is_initialized()
        self.num_replicas = num_replicas or (dist.get_world_size() if joined else 1)
        self.rank = rank if rank is not None else (dist.get_rank() if joined else 0)
        if not 0 <= self.rank < self.num_replicas:
            raise TrainerError(f"rank {self.rank} is not one of {self.num_replicas} replicas.")
        return self.num_replicas

    def batches_from(self, start: int) -> Iterator[list[int]]:
        # A rank that the last batch leaves empty repeats a sample, or the others would hang.
        batches = super().batches_from(start)
        return (batch[self.rank :: self.num_replicas] or batch[-1:] for batch in batches)


class DistributedLengthGroupedSampler(_RankShare, LengthGroupedSampler):
    """One rank's share of LengthGroupedSampler's batches. `batch_size` is per rank."""

    def __init__(
        self,
        lengths: Lengths,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        group_size: int = 100,
        seed: int = 0,
    ) -> None:
        global_size = batch_size * self._find_ranks(num_replicas, rank)
        LengthGroupedSampler.__init__(self, lengths, global_size, group_size=group_size, seed=seed)


class DistributedBucketSampler(_RankShare, _LengthAwareSampler):
    """One rank's share of batches drawn from buckets of lengths. `batch_size` is per rank.

    `boundaries` are the buckets' largest lengths; by default each bucket is 2% wider than the one
    before. What is left of a bucket joins the next, so no sample is dropped.
    """

    def __init__(
        self,
        lengths: Lengths,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        boundaries: Sequence[int] | None = None,
        seed: int = 0,
    ) -> None:
        global_size = batch_size * self._find_ranks(num_replicas, rank)
        _LengthAwareSampler.__init__(self, lengths, global_size, seed=seed)
        if boundaries is None:
            logarithms = np.log1p(self.lengths, dtype=np.float64)
            logarithms /= np.log(1.02)
            self.buckets = logarithms.astype(np.uint16)
        else:
            self.buckets = _narrow(np.searchsorted(np.sort(boundaries), self.lengths))

    def _group(self, shuffled: np.ndarray) -> np.ndarray:
        return shuffled[np.argsort(self.buckets[shuffled], kind="stable")]


def _narrow(keys: np.ndarray) -> np.ndarray:
    """NumPy sorts 16-bit integers in linear time."""
    fits = keys.dtype.kind in "iu" and keys.max(initial=0) < 2**16
    return keys.astype(np.uint16) if fits else keys
