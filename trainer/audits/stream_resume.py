"""The audit that a resumed stream goes on with the samples that the stopped run would have taken.

There are three ways to the saved position, from the quickest to the surest: the stream's own
state, this epoch read again, and all epochs read again. The first to give the saved samples wins.
"""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..checkpoint import state_json
from ..data.sample_summary import Summary, changed_fields
from ..data.streams import EpochReader, StreamSource
from ..errors import AuditError
from ..messages import notice, warn
from ..progress import Progress
from .no_trace import rewinder_of


def resume_stream(source: StreamSource, progress: Progress) -> None:
    position = progress.stream_state
    if position is None:  # The source reads this epoch again.
        return
    if "unaudited_state" in position:
        source.resumed = _from_unaudited_state(source, progress, position["unaudited_state"])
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
        first_way = self._by_state if has_state and self._has_evidence else self._by_this_epoch
        if reader := self._audited(first_way):
            return reader

        is_repeatable = self._find_random_fields()
        ways = [first_way] if self._random_fields else []
        if first_way != self._by_this_epoch:
            ways.append(self._by_this_epoch)
        if self._epoch and not self._position["was_changed"]:
            ways.append(self._by_all_epochs)
        if not is_repeatable:
            ways = []
        for way in ways:
            if way != first_way:
                what = "this epoch" if way == self._by_this_epoch else "all epochs so far"
                notice(f"the stream did not come back to its place. Reading {what} again.")
            if reader := self._audited(way):
                return reader
        return self._unaudited(is_repeatable, has_state)

    def _audited(self, way: Callable[[], EpochReader | None]) -> EpochReader | None:
        reader = way()
        if reader and self._is_at_position(reader):
            return reader
        del reader  # Its generator's `finally` must run before the stream is rewound.
        self._rewind()
        return None

    def _unaudited(self, is_repeatable: bool, has_state: bool) -> EpochReader:
        """For a stream that a callback steers, or whose `fingerprint` is the user's word."""
        if not (self._position["was_changed"] or hasattr(self._source.stream, "fingerprint")):
            cause = "Its data has changed, or depends on more than its epoch and its state"
            if not is_repeatable:
                cause = "It gives other samples each time that it is read, so seed its generator"
            raise AuditError(
                f"The train stream cannot go on where it stopped, in epoch {self._epoch}. {cause}. "
                "To go on with whatever it gives, give the stream a `fingerprint` string."
            )
        if not self._position["has_ended"]:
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


def _from_unaudited_state(
    source: StreamSource, progress: Progress, state: Any
) -> EpochReader | None:
    """Formats 1 and 2 hold the state after the last batch. A replay must arrive at that state."""
    epoch, start, stream = progress.epoch, progress.batches_in_epoch, source.stream
    if start and source.has_state:
        notice("this checkpoint has nothing to audit its stream by. Reading this epoch again.")
        rewind = _rewinder(source)
        reader = EpochReader(source, epoch)
        reader.read_up_to(start)
        if state_json.dumps(stream.state_dict()) == state_json.dumps(state):
            reader.read()
            return reader
        rewind()
        warn("that did not lead to the stream's saved state, so the run goes on from that state.")
    if not source.has_state:
        return None
    stream.load_state_dict(state)
    reader = EpochReader(source, epoch)
    reader.batches = start
    # At an epoch's start, the state may be that of the last one's end, which this has used up.
    return reader if reader.read() or start else None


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
