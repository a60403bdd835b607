"""The audit that a resumed stream goes on with the samples that the stopped run would have taken.

There are three ways to the saved position, from the quickest to the surest: the stream's own
state, this epoch read again, and all epochs read again. The first to give the saved samples wins.
"""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import state_json
from ..data.sample_summary import Summary, changed_fields
from ..data.streams import EpochReader, StreamSource
from ..errors import AuditError
from ..messages import notice, warn
from ..progress import Progress
from .no_trace import rewinder_of


def resume_stream(source: StreamSource, progress: Progress, has_new_data: bool) -> None:
    position = progress.stream_state
    if has_new_data or not progress.step:  # The source reads this epoch up to the position.
        return
    if position is None or "unaudited_state" in position:
        state = position and position["unaudited_state"]
        source.resumed = _without_a_summary(source, progress, state)
        return
    reader = _Search(source, position).run()
    reader.first, reader.was_changed = position["first"], position["was_changed"]
    # A stream that has been read to its epoch's end begins the next as it would have.
    source.resumed = None if position["has_ended"] else reader


class _Search:
    def __init__(self, source: StreamSource, position: dict[str, Any]) -> None:
        self._source, self._position, self._epoch = source, position, position["epoch"]
        self._rewind = _rewinder(source)
        self._random_fields: set[str] = set()
        # Samples that all look alike could not show that a state is wrong.
        self._has_evidence = position["first"] != position["recent"][-1]

    def run(self) -> EpochReader:
        has_state = self._position["state"] is not None
        ways = {"this epoch": self._by_this_epoch}
        if has_state and self._has_evidence and not self._state_outlasts_its_epoch():
            ways = {"its state": self._by_state, **ways}
        if self._epoch and not self._position["was_changed"]:
            ways["all epochs so far"] = self._by_all_epochs

        quickest = ways.pop(next(iter(ways)))
        if reader := self._audited(quickest):
            return reader
        if not self._find_random_fields():
            return self._unaudited(has_state, is_repeatable=False)
        if self._random_fields and (reader := self._audited(quickest)):
            return reader
        for what, way in ways.items():
            notice(f"the stream did not come back to its place. Reading {what} again.")
            if reader := self._audited(way):
                return reader
        return self._unaudited(has_state, is_repeatable=True)

    def _audited(self, way: Callable[[], EpochReader | None]) -> EpochReader | None:
        reader = way()
        if reader and self._is_at_position(reader):
            return reader
        del reader  # Its generator's `finally` must run before the stream is rewound.
        self._rewind()
        return None

    def _unaudited(self, has_state: bool, is_repeatable: bool) -> EpochReader:
        """For a stream that a callback steers, or whose `fingerprint` is the user's word."""
        is_steered = self._position["was_changed"]
        if not (is_steered or hasattr(self._source.stream, "fingerprint")):
            cause = "Its data has changed, or it draws from a generator without a seed"
            if not is_repeatable:
                cause = (
                    "It gives other samples each time that it is read, so seed its generator. "
                    "If it keeps an iterator from one epoch to the next, give it a state_dict"
                )
            raise AuditError(
                f"The train stream cannot go on where it stopped, in epoch {self._epoch}. {cause}. "
                "To go on with whatever it gives, give the stream a `fingerprint` string."
            )
        if not (is_steered and self._position["has_ended"]):
            warn("the stream gives other samples than before the stop, so the resume is not exact.")
        reader = (self._by_state() if has_state else None) or EpochReader(self._source, self._epoch)
        reader.read_up_to(math.inf if self._position["has_ended"] else self._position["batches"])
        return reader

    # The three ways. Each stops before the samples that the checkpoint has a summary of.

    def _by_state(self) -> EpochReader | None:
        position, reader = self._position, EpochReader(self._source, self._epoch)
        try:
            reader.seek(
                copy.deepcopy(position["state"]), position["batches"] - len(position["recent"])
            )
        except Exception:
            return None  # A state that does not load is as good as none.
        return reader

    def _by_this_epoch(self) -> EpochReader | None:
        reader = EpochReader(self._source, self._epoch)
        reader.read()
        return reader if self._is_same(self._position["first"], reader.first) else None

    def _by_all_epochs(self) -> EpochReader | None:
        for epoch in range(self._epoch):
            EpochReader(self._source, epoch).read_up_to(math.inf)
        return self._by_this_epoch()

    def _state_outlasts_its_epoch(self) -> bool:
        """Whether every later epoch would also begin at the loaded state, and so lose its start."""

        def start_of_next_epoch() -> Summary:
            reader = EpochReader(self._source, self._epoch + 1)
            reader.read()
            return reader.first

        try:
            usual = start_of_next_epoch()
            self._rewind()
            self._by_state()
            first, second = start_of_next_epoch(), start_of_next_epoch()
        except Exception:
            return False  # Such a stream has no next epoch.
        finally:
            self._rewind()
        if not first:
            return bool(usual)
        # A field that differs between the two is random, or the stream has moved on, as it should.
        return bool(set(changed_fields(usual, first)) - set(changed_fields(first, second)))

    def _is_at_position(self, reader: EpochReader) -> bool:
        position = self._position
        reader.read_up_to(position["batches"])
        if reader.batches != position["batches"]:
            return False
        found = [batch.summary for batch in list(reader.recent)[-len(position["recent"]) :]]
        if not all(map(self._is_same, position["recent"], found)):
            return False
        return not position["has_ended"] or reader.read() is None

    def _is_same(self, saved: Summary, found: Summary) -> bool:
        return (
            bool(found) == bool(saved) and set(changed_fields(saved, found)) <= self._random_fields
        )

    def _first_batches(self) -> list[Summary]:
        reader = EpochReader(self._source, self._epoch)
        return [batch.summary for _ in range(4) if (batch := reader.read())]

    def _find_random_fields(self) -> bool:
        """Returns whether any field is left that tells one batch from another."""
        readings = []
        for _ in range(2):
            readings.append(self._first_batches())
            self._rewind()
        for first, second in zip(*readings, strict=False):
            self._random_fields.update(changed_fields(first, second))
        varying = {name for each in readings[0] for name in changed_fields(readings[0][0], each)}
        return not self._random_fields or bool(varying - self._random_fields)


def _without_a_summary(source: StreamSource, progress: Progress, state: Any) -> EpochReader:
    """Formats 1 and 2 hold at most the state after the last batch, at which a replay must end."""
    epoch, start, stream = progress.epoch, progress.batches_in_epoch, source.stream
    notice("this checkpoint has nothing to audit its stream by. Reading all epochs so far again.")
    rewind = _rewinder(source)

    def is_at_state() -> bool:
        if state is None or not source.has_state:
            return True
        return state_json.dumps(stream.state_dict()) == state_json.dumps(state)

    for earlier in range(epoch):
        EpochReader(source, earlier).read_up_to(math.inf)
    reader = EpochReader(source, epoch)
    reader.read_up_to(start)
    # At an epoch's start the state is that of the last one's end, which must not be loaded.
    if start and not is_at_state():
        rewind()
        warn("that did not lead to the stream's saved state, so the run goes on from that state.")
        stream.load_state_dict(state)
        reader = EpochReader(source, epoch)
        reader.batches = start
    reader.read()
    return reader


def _rewinder(source: StreamSource) -> Callable[[], None]:
    """The stream's state reaches what its attributes do not, such as an object that it reads by."""
    rewind_attributes, state = rewinder_of(source.stream), None
    if source.has_state:
        with suppress(Exception):  # It may have none before it is read.
            state = copy.deepcopy(source.stream.state_dict())

    def rewind() -> None:
        if state is not None:
            with suppress(Exception):
                source.stream.load_state_dict(copy.deepcopy(state))
        rewind_attributes()

    return rewind
