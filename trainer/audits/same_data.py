"""The audit that all ranks see the same data, of which the trainer then gives each its share.

A sampler or dataset that is already split by rank would be split twice, and lose most samples.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from ..checkpoint.fingerprints import fingerprint_dataset
from ..data.batching import Fetcher, GlobalBatch, already_collated
from ..data.sample_fields import fields_of
from ..data.seeding import seed_generators
from ..distributed.world import World
from ..errors import AuditError
from ..messages import warn
from .no_trace import reading_without_trace

_SAMPLES = 16
_READS = 6
"""A random field, such as a flipped picture, may repeat once by chance, but not so often."""

Digests = dict[str, str]
"""For each field of some samples, a hash of its values in all of them."""


def refuse_different_batches(batch: GlobalBatch, world: World) -> None:
    """For a batch of indices."""
    if world.describe_difference(str(batch.micro_batches)):
        raise AuditError(
            f"The ranks' samplers picked different batches for step {batch.step}. build_sampler "
            "must give every rank the same global batches, which the trainer then shares out. "
            "Drop any split by rank, as in a DistributedSampler, and seed any generator alike."
        )


class SameDataAudit:
    """Compares samples before any is collated, as a collator may change those of its own rank."""

    def __init__(self, dataset: Any, split: str, world: World, task: object) -> None:
        self._dataset, self._split, self._world, self._task = dataset, split, world, task
        self._is_stream = isinstance(dataset, IterableDataset)
        # A fingerprint is the user's word for what the dataset holds.
        self._is_due = world.size > 1 and not hasattr(dataset, "fingerprint")

    def check_indexed(self) -> None:
        """Reads a few samples, spread over the dataset. A stream is left to `checking`."""
        if self._is_stream or not self._is_due:
            return
        size = len(self._dataset)
        indices = list(range(0, size, max(1, size // _SAMPLES)))
        read = partial(Fetcher(self._dataset, already_collated, 0, self._split).read, 0, indices)
        with reading_without_trace(self._dataset):
            if self._differing(_digests_of(read)):
                self._compare_what_repeats(read)

    def checking(self, batches: Iterator[GlobalBatch]) -> Iterator[GlobalBatch]:
        """The same batches. A stream is read again only if the ranks' first ones differ."""
        if not (self._is_stream and self._is_due):
            return batches
        self._is_due = False
        first = list(itertools.islice(batches, 1))
        samples = [sample for batch in first for part in batch.micro_batches for sample in part]
        if self._differing(_digests_of(lambda: samples[:_SAMPLES])):
            with reading_without_trace(self._dataset):
                self._compare_what_repeats(self._stream_reader())
        return itertools.chain(first, batches)

    def _compare_what_repeats(self, read: Callable[[], Any]) -> None:
        """A dataset may have a generator of its own, whose numbers may differ between ranks."""
        first = _digests_of(read)
        random_fields: set[str] = set()
        for _ in range(_READS):
            again = _digests_of(read)
            random_fields |= {name for name in first if again.get(name) != first[name]}
        random_fields = self._world.union(random_fields)

        if self._differing(first) - random_fields:
            raise AuditError(
                f"The ranks read different samples from the {self._split} dataset. build_dataset "
                "must give every rank all of it, in one order, as the trainer shares out the "
                "samples. Drop any split by rank, such as split_dataset_by_node. If they are in "
                "fact the same, give the dataset a `fingerprint` string."
            )
        if self._world.any(first.keys() <= random_fields):
            warn(
                f"the ranks read different samples from the {self._split} dataset, and nothing "
                "in it repeats when it is read again. If it is split by rank, most samples are "
                "lost: give every rank all of it."
            )

    def _differing(self, own: Digests) -> set[str]:
        # A rank may take long to build or read its data, so this waits without a timeout.
        first, *others = self._world.on_every_rank(lambda: own)
        names = set()
        for other in others:
            names |= {name for name in first.keys() & other.keys() if first[name] != other[name]}
        return names

    def _stream_reader(self) -> Callable[[], list[Any]]:
        """It reads a copy, as the stream itself is in use and may keep its position."""
        stream: Any = ()
        with suppress(Exception):
            stream = copy.deepcopy(self._dataset, {id(self._task): self._task})
        return lambda: list(itertools.islice(stream, _SAMPLES))


def _digests_of(read: Callable[[], Any]) -> Digests:
    """Samples that cannot be read here have none. Training reports that, if it is a fault."""
    seed_generators("same data")
    with suppress(Exception):
        samples = read()
        return _digests(samples if isinstance(samples, list) else [samples])
    return {}


def _digests(samples: list[Any]) -> Digests:
    columns: dict[str, list[Any]] = {}
    for sample in samples:
        for name, value in fields_of(sample, ""):
            columns.setdefault(name, []).append(value)
    return {name: fingerprint_dataset(values, None)["sha256"] for name, values in columns.items()}
