"""Global batches of a `ShardedStream`, of which each rank reads and receives only its share.

The stream's order takes one record from each logical reader in turn. The ranks share out the
readers, and tell each other only how many records each has ready. From that, all work out the
same batch. Each record then goes to the rank whose micro-batch it is in.
"""

import copy
import heapq
import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any, NamedTuple

from ...config import TrainConfig
from ...distributed.world import World
from ...errors import ShardError, TrainerError
from ..batching import GlobalBatch, assign_to_rank
from ..source import Samples, Source
from .readers import Plan, Position, Turn
from .records import Record, pack
from .rounds import Round, Worker, read_rounds
from .stream import ShardedStream

_AUDITED_STEPS, _AUDITED_MICRO_BATCHES = 3, 4
"""In a launch's first steps, all ranks get the first micro-batches, for the audit of the loss."""


class Item(NamedTuple):
    """A place in a batch. Only the rank that has read the record has it."""

    holder: int
    record: Record | None


class ShardedSource(Source):
    def __init__(
        self,
        stream: ShardedStream,
        batch_size: int,
        config: TrainConfig,
        world: World,
        is_training: bool,
    ) -> None:
        self._stream, self._batch_size, self._config, self._world = (
            stream,
            batch_size,
            config,
            world,
        )
        self._is_training = is_training
        self._least = batch_size if is_training and config.drop_last else 1
        self._steps_to_audit = _AUDITED_STEPS if is_training else 0

    def steps_in(self, epoch: int) -> None:
        return None

    def batches(self, epoch: int, start: int, state: Any) -> Iterator[Samples]:
        config, world = self._config, self._world
        # The workers set how far ahead a rank asks, and the ranks must ask together.
        if counts := world.describe_difference(str(config.num_workers)):
            raise TrainerError(f"A ShardedStream needs one --num_workers on all ranks: {counts}.")
        plan = self._stream.plan(config.seed, epoch)
        # An evaluation's batch is one rank's, so it takes several at a time.
        wanted = self._batch_size * (1 if self._is_training else world.data_size)
        with ExitStack() as workers:
            order = _Order(plan, world, state if start else None, math.ceil(wanted / plan.readers))
            order.start(config.num_workers, workers)
            while order.has(self._least):
                items = order.take(self._batch_size, by_reader=self._is_training)
                ends_epoch = not order.has(self._least)
                yield items, ends_epoch, None if ends_epoch else order.position()

    def deliver(self, batch: GlobalBatch) -> None:
        world, parts = self._world, batch.micro_batches
        receivers = self._receivers(len(parts))
        outgoing: list[dict[tuple[int, int], Record]] = [{} for _ in range(world.size)]
        has_to_move = False
        for index, part in enumerate(parts):
            for row, (holder, record) in enumerate(part):
                has_to_move |= receivers[index] != [holder]
                if record is not None:
                    for rank in receivers[index]:
                        is_here = rank == world.rank
                        outgoing[rank][index, row] = (
                            record if is_here else record.for_another_rank()
                        )
        batch.micro_batches = [[None] * len(part) for part in parts]
        batch.unsorted = None
        for share in world.exchange(outgoing) if has_to_move else [outgoing[world.rank]]:
            for (index, row), record in share.items():
                batch.micro_batches[index][row] = record

        batch.held_by_all = 0
        if self._steps_to_audit and len(parts) > 1:
            self._steps_to_audit -= 1
            batch.held_by_all = min(len(parts), _AUDITED_MICRO_BATCHES)
        for_all = set(range(batch.held_by_all))
        if len(parts) < world.data_size:  # A rank without a micro-batch pads with the last.
            for_all.add(len(parts) - 1)
        if for_all:
            self._give_to_all(
                batch, [index for index in for_all if receivers[index][0] == world.rank]
            )

    def _give_to_all(self, batch: GlobalBatch, own: list[int]) -> None:
        """They are transformed first, so that no rank does that again."""

        def transformed(record: Record) -> Record:
            sample = self._stream.sample_of(record, self._config.seed, batch.epoch)
            return record._replace(content=pack(sample), is_transformed=True)

        def own_share() -> dict[int, list[Record]]:
            return {index: list(map(transformed, batch.micro_batches[index])) for index in own}

        for share in self._world.on_every_rank(own_share):
            for index, records in share.items():
                batch.micro_batches[index] = records

    def _receivers(self, count: int) -> dict[int, list[int]]:
        """For each micro-batch, its ranks. There are several where they split one model."""
        return {
            index: ranks
            for data_rank, ranks in self._ranks_by_data_rank.items()
            for index in assign_to_rank(count, data_rank, self._world.data_size)
        }

    @cached_property
    def _ranks_by_data_rank(self) -> dict[int, list[int]]:
        ranks: dict[int, list[int]] = {}
        for rank, data_rank in enumerate(self._world.all_gather(self._world.data_rank)):
            ranks.setdefault(data_rank, []).append(rank)
        return ranks


class _Order:
    """One epoch's sequence of records. All ranks must make the same calls."""

    def __init__(self, plan: Plan, world: World, saved: Any, portion_size: int) -> None:
        self._plan, self._world, self._portion_size = plan, world, portion_size
        numbers = range(plan.readers)
        self._holders = [number * world.size // plan.readers for number in numbers]
        own = [number for number in numbers if self._holders[number] == world.rank]
        self._positions = {n: _loaded(saved["readers"][n]) if saved else Position() for n in own}
        self._last_turns = {number: self._positions[number].last_turn for number in own}
        self._waiting: dict[int, deque[tuple[Turn, Record]]] = {number: deque() for number in own}

        self._taken: list[int] = list(saved["taken"]) if saved else [0] * plan.readers
        self._read = list(self._taken)
        self._has_ended = [False] * plan.readers
        self._queue = [(taken, number) for number, taken in enumerate(self._taken)]
        """The reader that has given the fewest records is next."""
        heapq.heapify(self._queue)
        self._upcoming: deque[int] = deque()
        """The readers of the next records, as far as they are known."""

    def start(self, workers: int, cleanup: ExitStack) -> None:
        own, size = list(self._positions.items()), self._portion_size
        count = min(workers, len(own))
        self._rounds: list[Iterator[Round]] = [
            cleanup.enter_context(closing(Worker(self._plan, dict(own[n::count]), size)))
            for n in range(count)
        ]
        if not count:
            self._rounds = [read_rounds(self._plan, self._positions, size)]

    def has(self, count: int) -> bool:
        """Whether so many records are left. It reads on until it knows."""
        while len(self._upcoming) < count and self._queue:
            given, number = self._queue[0]
            if given < self._read[number]:
                self._upcoming.append(number)
                heapq.heapreplace(self._queue, (given + 1, number))
            elif self._has_ended[number]:
                heapq.heappop(self._queue)
            else:
                self._read_a_round()
        return len(self._upcoming) >= count

    def take(self, count: int, by_reader: bool) -> list[Item]:
        """Sorted `by_reader`, a batch's records mostly stay on the ranks that have read them."""
        self.has(count)
        numbers = [self._upcoming.popleft() for _ in range(min(count, len(self._upcoming)))]
        items = []
        for number in sorted(numbers) if by_reader else numbers:
            self._taken[number] += 1
            record = None
            if number in self._waiting:
                self._last_turns[number], record = self._waiting[number].popleft()
            items.append(Item(self._holders[number], record))
        return items

    def position(self) -> partial[dict[str, Any]]:
        """The ranks put its JSON together only for a save."""
        return partial(self._describe, list(self._taken), dict(self._last_turns))

    def _describe(self, taken: list[int], last_turns: dict[int, Turn]) -> dict[str, Any]:
        own = [
            asdict(position.pruned(last_turns[number], self._plan.buffer_size))
            for number, position in self._positions.items()
        ]
        readers = [each for share in self._world.all_gather(own) for each in share]
        return {"taken": taken, "readers": readers}

    def _read_a_round(self) -> None:
        counts: dict[int, int] = {}
        fault = None
        try:
            for rounds in self._rounds:
                for number, (records, ends) in next(rounds).items():
                    self._waiting[number] += records
                    self._positions[number].ends += ends
                    counts[number] = len(records)
        except ShardError as error:
            fault = error
        shares = self._world.all_gather(str(fault) if fault else counts)
        for share in shares:
            if isinstance(share, str):
                raise fault or ShardError(share)
            for number, count in share.items():
                self._read[number] += count
                self._has_ended[number] |= count < self._portion_size


def _loaded(position: dict[str, Any]) -> Position:
    return Position(**copy.deepcopy(position))
