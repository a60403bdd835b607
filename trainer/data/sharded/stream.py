"""`ShardedStream`, as a user builds it. source.py has how a run reads one."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from ...errors import TrainerError
from ...store.patterns import matching_files
from ..batching import RecordStream
from ..seeding import seed_generators
from .formats import read_shard
from .hugging_face import ReadsAStream
from .readers import Plan, Position, Reader, lasting_names, name_of
from .records import Record, unpack

_LEAST_READERS, _MOST_READERS = 8, 64
_SHARDS_FOR_A_READER = 8


class ShardedStream(RecordStream):
    """Records from many shards, in an order that depends on no rank, worker or resume.

    `shards` is a list of anything that `read` takes, or a pattern such as "train-{000..127}.tar".
    `read(shard)` yields a shard's records, and may leave some out. `transform(record)` is the
    costly work. `shuffle` is a buffer's size in records, and the shards are shuffled with it.
    `readers` is how many shards are read side by side, and so how many processes can share that.
    """

    def __init__(
        self,
        shards: Iterable[Any] | str | os.PathLike[str],
        read: Callable[[Any], Iterable[Any]] = read_shard,
        transform: Callable[[Any], Any] | None = None,
        shuffle: int = 0,
        *,
        readers: int | None = None,
    ) -> None:
        self.shards: list[Any]
        if isinstance(shards, str | os.PathLike):
            self.shards = matching_files(str(shards))
        else:
            self.shards = list(shards)
        self.read, self.transform, self.shuffle, self.epoch = read, transform, shuffle, 0
        if not self.shards:
            raise TrainerError(f"A ShardedStream needs shards, and {shards!r} has none.")
        if type(shuffle) is not int or shuffle < 0:
            raise TrainerError(f"shuffle is a buffer's size, such as 1000, and not {shuffle!r}.")
        if readers is not None and readers < 1:
            raise TrainerError(f"A ShardedStream needs at least 1 of readers, not {readers}.")
        # A resume reads the open shards again, so only a small part of them is open at a time.
        usual = max(_LEAST_READERS, min(_MOST_READERS, len(self.shards) // _SHARDS_FOR_A_READER))
        self.readers = min(len(self.shards), readers or usual)
        described = (self.shard_names(), shuffle, self.readers)
        self.fingerprint = hashlib.sha256(repr(described).encode()).hexdigest()

    @classmethod
    def of(
        cls,
        stream: Any,
        transform: Callable[[Any], Any] | None = None,
        shuffle: int = 0,
        *,
        readers: int | None = None,
    ) -> "ShardedStream":
        """Over the shards of a `datasets.IterableDataset`."""
        read = ReadsAStream(stream)
        sharded = cls(range(read.count), read, transform, shuffle, readers=readers)
        sharded.fingerprint += read.fingerprint()
        return sharded

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        """For use outside a trainer: in this process, in the order that seed 0 gives."""
        worker = get_worker_info()
        if worker and worker.num_workers > 1:
            raise TrainerError("Each worker would read all of this ShardedStream. Use no workers.")
        plan = self.plan(None, self.epoch)
        readers = deque(iter(Reader(plan, number, Position())) for number in range(self.readers))
        while readers:
            reader = readers.popleft()
            if following := next(reader, None):
                readers.append(reader)
                yield self.sample_of(following[1], None, self.epoch)

    def shard_names(self) -> list[str]:
        return lasting_names(self.shards)

    def plan(self, seed: int | None, epoch: int) -> Plan:
        read = self.read.in_epoch(epoch) if isinstance(self.read, ReadsAStream) else self.read
        return Plan(self.shards, read, self.readers, self.shuffle, seed, epoch)

    def sample_of(self, record: Record, seed: int | None, epoch: int) -> Any:
        value = unpack(record.content)
        if self.transform is None or record.is_transformed:
            return value
        if seed is not None:
            seed_generators(seed, "transform", epoch, record.shard, record.number)
        try:
            sample = self.transform(value)
        except Exception as error:
            error.add_note(f"This was in transform, for {self._place_of(record)}.")
            raise
        if sample is None:
            raise TrainerError(
                f"transform returned None for {self._place_of(record)}. Leave records out in read."
            )
        return sample

    def _place_of(self, record: Record) -> str:
        return f"record {record.number} of the shard {name_of(self.shards[record.shard])}"
