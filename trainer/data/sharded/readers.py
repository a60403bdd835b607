"""A stream's logical readers. Each reads its own shards in turn, and shuffles their records.

Nothing here knows of ranks or workers, so a reader gives the same records wherever it runs.
"""

import heapq
import math
import posixpath
import re
import reprlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np

from ...errors import ShardError
from ...redaction import hide_secrets
from ..seeding import derive_seed, seed_generators
from .records import Record, pack

Turn = tuple[int, int]
"""When a record is given out: its index plus a random delay, and then its index."""

_END = object()


@dataclass
class Position:
    """How far a reader has come. Its records have indices that count through all its shards."""

    last_turn: Turn = (-1, -1)
    """Every record up to this turn has been trained on, and no other."""
    first_shard: int = 0
    """Those before this one hold nothing more."""
    first_index: int = 0
    ends: list[int] = field(default_factory=list)
    """From `first_shard` on: the index after the last record, of each that has been read whole."""

    def pruned(self, last_turn: Turn, buffer_size: int) -> "Position":
        """At `last_turn`, without the shards that no record can still be waiting from."""
        done = sum(end + buffer_size - 1 <= last_turn[0] for end in self.ends)
        first_index = self.ends[done - 1] if done else self.first_index
        return Position(last_turn, self.first_shard + done, first_index, self.ends[done:])


@dataclass
class Plan:
    """Which shards each reader has in one epoch."""

    shards: Sequence[Any]
    read: Callable[[Any], Iterable[Any]]
    readers: int
    shuffle: int
    seed: int | None
    """None leaves the global generators alone."""
    epoch: int

    @property
    def buffer_size(self) -> int:
        """Of one reader."""
        return max(1, math.ceil(self.shuffle / self.readers))

    def shards_of(self, reader: int) -> list[int]:
        count = len(self.shards)
        order = np.arange(count)
        if self.shuffle:
            # NumPy promises that RandomState's numbers never change, so a run resumes anywhere.
            seed = derive_seed(self.seed or 0, "shards", self.epoch)
            order = np.random.RandomState(seed).permutation(count)
        return order[reader * count // self.readers : (reader + 1) * count // self.readers].tolist()


class Reader:
    """Iterates over the turns and the records after its position.

    A record's turn follows from its index alone. So a resume needs no content of the shuffle
    buffer, and can tell which shards still hold a record without opening them.
    """

    def __init__(self, plan: Plan, number: int, position: Position) -> None:
        self._plan, self._position = plan, position
        self._shards = plan.shards_of(number)[position.first_shard :]
        self._salt = derive_seed(plan.seed or 0, "delays", plan.epoch, number) << 32
        self._buffer_size = plan.buffer_size
        self.ends = list(position.ends)

    def __iter__(self) -> Iterator[tuple[Turn, Record]]:
        buffer: list[tuple[Turn, Record]] = []
        for index, record in self._untrained_records():
            heapq.heappush(buffer, (self._turn_of(index), record))
            # The newest record stays, so the end of a shard is known before its last is given.
            while buffer[0][0][0] < index:
                yield heapq.heappop(buffer)
        while buffer:
            yield heapq.heappop(buffer)

    def _untrained_records(self) -> Iterator[tuple[int, Record]]:
        start = self._position.first_index
        for place, shard in enumerate(self._shards):
            known_end = self.ends[place] if place < len(self.ends) else None
            if known_end is not None and not self._has_untrained(start, known_end):
                start = known_end
                continue
            end = yield from self._read(shard, start)
            if known_end is None:
                self.ends.append(end)
            # Had a shard ended with the last record that was trained on, its end would be known.
            is_cut_short = known_end is None and self._position.last_turn[1] >= max(start, end - 1)
            if is_cut_short or known_end not in (None, end):
                raise self._fault(shard, "it has another number of records than before the stop")
            start = end

    def _read(self, shard: int, start: int) -> Generator[tuple[int, Record], None, int]:
        """Returns the index after the shard's last record."""
        index = start
        for value in self._values_of(shard):
            if self._turn_of(index) > self._position.last_turn:
                yield index, Record(shard, index - start, pack(value))
            index += 1
        return index

    def _values_of(self, shard: int) -> Iterator[Any]:
        plan, number = self._plan, 0
        try:
            self._seed(shard, "start")
            records = iter(plan.read(plan.shards[shard]))
            while True:
                # Other readers run in between, and `read` may draw, to filter for example.
                self._seed(shard, number)
                if (value := next(records, _END)) is _END:
                    return
                yield value
                number += 1
        except Exception as error:  # The user's `read` may raise anything.
            cause = f"after {number} records, {type(error).__name__}: {str(error).rstrip('.')}"
            raise self._fault(shard, cause) from error

    def _seed(self, shard: int, place: int | str) -> None:
        if self._plan.seed is not None:
            seed_generators(self._plan.seed, "read", self._plan.epoch, shard, place)

    def _fault(self, shard: int, cause: str) -> ShardError:
        return ShardError(
            f"Cannot read the shard {name_of(self._plan.shards[shard])}: {cause}. Mend or restore "
            "it, then run the same command to continue."
        )

    def _has_untrained(self, start: int, end: int) -> bool:
        """If any record is still to come, one of the last few is."""
        last_few = range(max(start, end - self._buffer_size), end)
        return any(self._turn_of(index) > self._position.last_turn for index in last_few)

    def _turn_of(self, index: int) -> Turn:
        return index + _scrambled(self._salt + index) % self._buffer_size, index


def name_of(shard: Any) -> str:
    return str(shard) if isinstance(shard, str | PathLike) else reprlib.repr(shard)


def lasting_names(shards: Sequence[Any]) -> list[str]:
    """Without the folder that they share, as the data may move, and without a link's signature."""
    names = [hide_secrets(str(shard)) for shard in shards]
    if not all(isinstance(shard, str | PathLike) for shard in shards):
        return [re.sub(r" at 0x\w+", "", name) for name in names]
    start = posixpath.commonprefix([name.partition("?")[0] for name in names]).rfind("/") + 1
    return [name[start:] for name in names]


def _scrambled(number: int) -> int:
    """The SplitMix64 hash."""
    number = (number * 0x9E3779B97F4A7C15) % 2**64
    number = ((number ^ number >> 30) * 0xBF58476D1CE4E5B9) % 2**64
    number = ((number ^ number >> 27) * 0x94D049BB133111EB) % 2**64
    return number ^ number >> 31
