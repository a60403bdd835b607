"""The audit that all ranks see the same data, of which the trainer then gives each its share.

A sampler or dataset that is already split by rank would be split twice, and lose most samples.
"""

import copy
import itertools
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from ..checkpoint.fingerprints import fingerprint_dataset
from ..data.batching import Fetcher, GlobalBatch, already_collated
from ..data.seeding import seed_generators
from ..distributed.world import World
from ..errors import AuditError
from ..messages import warn
from ..run.process_state import keeping_process_state
from .no_trace import keeping_attributes, keeping_generators, with_inner_datasets

_SAMPLES = 16
_READS = 6
"""A random field, such as a flipped picture, may repeat once by chance, but not so often."""

Digests = dict[str, str]
"""For each field of some samples, a hash of its values in all of them."""


class SameDataAudit:
    """For one dataset. All ranks must call `check` together."""

    def __init__(self, dataset: Any, split: str, world: World, task: object) -> None:
        self._dataset, self._split, self._world, self._task = dataset, split, world, task
        self._is_stream = isinstance(dataset, IterableDataset)
        # The ranks' fingerprints have been compared, and one that the user gave is trusted.
        self._has_seen_samples = hasattr(dataset, "fingerprint")

    def check(self, batch: GlobalBatch) -> None:
        if self._world.size == 1:
            return
        items = [item for part in batch.micro_batches for item in part]
        if not self._is_stream and self._world.describe_difference(str(items)):
            raise self._different_batches(batch.step)
        if self._has_seen_samples:
            return
        self._has_seen_samples = True

        owners = with_inner_datasets(self._dataset)
        with keeping_process_state(), keeping_generators(owners), keeping_attributes(owners):
            if self._is_stream:
                self._compare(_digests(items[:_SAMPLES]), self._stream_reader)
            else:
                read = partial(self._read_spread, batch.epoch)
                self._compare(_digests_of(read), lambda: read)

    def _compare(self, at_hand: Digests, make_reader: Callable[[], Callable[[], Any]]) -> None:
        """A dataset may have a generator of its own, so only what repeats must be the same."""
        if not self._differing(at_hand):
            return
        read = make_reader()
        first = _digests_of(read)
        unstable: set[str] = set()
        for _ in range(_READS):
            again = _digests_of(read)
            unstable |= {name for name in first if again.get(name) != first[name]}
        unstable = self._world.union(unstable)

        if self._differing(first) - unstable:
            raise self._different_samples()
        if self._is_stream and self._world.any(first.keys() <= unstable):
            warn(
                f"the ranks read different samples from the {self._split} stream, and nothing in "
                "it repeats when it is read again. If it is split by rank, most samples are lost: "
                "give every rank the whole stream."
            )

    def _differing(self, own: Digests) -> set[str]:
        first, *others = self._world.all_gather(own)
        return {
            name
            for name in first
            for other in others
            if other.get(name, first[name]) != first[name]
        }

    def _read_spread(self, epoch: int) -> Any:
        size = len(self._dataset)
        indices = list(range(0, size, max(1, size // _SAMPLES)))
        return Fetcher(self._dataset, already_collated, 0, self._split).read(epoch, indices)

    def _stream_reader(self) -> Callable[[], list[Any]]:
        """It reads a copy, as the stream itself is in use and may keep its position."""
        stream: Any = ()
        with suppress(Exception):
            stream = copy.deepcopy(self._dataset, {id(self._task): self._task})
        return lambda: list(itertools.islice(stream, _SAMPLES))

    def _different_batches(self, step: int) -> AuditError:
        if self._split != "train":
            return self._different_samples()
        return AuditError(
            f"The ranks' samplers picked different batches for step {step}. build_sampler must "
            "give every rank the same global batches, which the trainer then shares out. Drop any "
            "split by rank, as in a DistributedSampler, and seed a generator of your own alike."
        )

    def _different_samples(self) -> AuditError:
        return AuditError(
            f"The ranks read different samples from the {self._split} dataset. build_dataset must "
            "give every rank all of it, in one order, as the trainer shares out the samples. Drop "
            "any split by rank, such as split_dataset_by_node. If they are in fact the same, give "
            "the dataset a `fingerprint` string."
        )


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
        for name, value in _fields_of(sample).items():
            if isinstance(value, str) and os.path.isabs(value):
                value = os.path.basename(value)  # Each machine may keep its files elsewhere.
            columns.setdefault(str(name), []).append(value)
    return {name: fingerprint_dataset(values, None)["sha256"] for name, values in columns.items()}


def _fields_of(sample: Any) -> Mapping[Any, Any]:
    if isinstance(sample, Mapping):
        return sample
    if isinstance(sample, tuple | list):
        return dict(enumerate(sample))
    return getattr(sample, "__dict__", None) or {"": sample}
