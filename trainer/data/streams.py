"""Global batches of any IterableDataset. Every rank reads the whole sequence.

With each batch goes what a resume needs to find its place, and to prove that it has: a state of
the stream from a little earlier, and a summary of the samples since. audits/stream_resume.py does.
"""

import copy
import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from .. import state_json
from ..errors import TrainerError
from ..messages import notice
from .sample_summary import Summary, summarize
from .seeding import seed_generators
from .source import Samples, Source, set_epoch

_LEAST_EVIDENCE, _MOST_EVIDENCE = 8, 16
"""The samples that a resume compares: at least the first number, and of a batch the second."""


@dataclass
class ReadBatch:
    samples: list[Any]
    state: Any
    """The stream's, before the last of the samples."""

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.samples[:: math.ceil(len(self.samples) / _MOST_EVIDENCE)])


class StreamSource(Source):
    def __init__(self, stream: Any, batch_size: int, seed: int, drop_last: bool = False) -> None:
        self.stream, self.batch_size, self.seed = stream, batch_size, seed
        self.least = batch_size if drop_last else 1
        self.has_state = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        self.resumed: EpochReader | None = None
        """A reader whose latest batch is the first that this launch trains on."""

    def steps_in(self, epoch: int) -> int | None:
        if not hasattr(self.stream, "__len__"):
            return None
        return (len(self.stream) + self.batch_size - self.least) // self.batch_size

    def batches(self, epoch: int, start: int, state: Any) -> Iterator[Samples]:
        reader, self.resumed = self.resumed, None
        if reader is None:
            reader = EpochReader(self, epoch)
            reader.read_up_to(start + 1)
        self.count = self.steps_in(epoch)
        current = reader.recent[-1] if reader.batches > start else None
        while current is not None:
            following = reader.read()  # Only this tells whether the epoch ends.
            yield current.samples, following is None, reader.position()
            current = following


class EpochReader:
    def __init__(self, source: StreamSource, epoch: int) -> None:
        set_epoch(source.stream, epoch)
        self._source, self.epoch = source, epoch
        self.batches = 0
        """How many have been read in this epoch."""
        self.has_ended = False
        self.first: Summary = {}
        """Of the epoch's first batch."""
        self.recent: deque[ReadBatch] = deque(
            maxlen=1 + math.ceil(_LEAST_EVIDENCE / source.batch_size)
        )
        self.was_changed = False
        """Whether other code, such as a callback, has set an attribute of the stream."""
        self._samples: Iterator[Any] | None = None
        self._attributes = _attributes_of(source.stream)

    def seek(self, state: Any, batches: int) -> None:
        """Go on from the `state` of the epoch's batch of that number."""
        self._source.stream.load_state_dict(state)
        # A stream may draw its order as it begins, so it begins with the numbers that it had then.
        # The sample that this gives has been trained on, which is why the state is from before it.
        samples = self._begin()
        seed_generators(self._source.seed, "stream", self.epoch, 0)
        last = list(itertools.islice(samples, 1))
        self.recent.append(ReadBatch(last, state))
        self.batches, self._attributes = batches, _attributes_of(self._source.stream)

    def read_up_to(self, batches: int | float) -> None:
        while self.batches < batches and self.read():
            pass

    def read(self) -> ReadBatch | None:
        source = self._source
        self.was_changed |= self._attributes != _attributes_of(source.stream)
        samples = self._samples or self._begin()
        seed_generators(source.seed, "stream", self.epoch, self.batches)
        read = list(itertools.islice(samples, source.batch_size - 1))
        state = copy.deepcopy(source.stream.state_dict()) if source.has_state else None
        read += itertools.islice(samples, 1)
        self._attributes = _attributes_of(source.stream)
        if len(read) < source.least:
            self.has_ended = True
            return None

        batch = ReadBatch(read, state)
        self.batches += 1
        self.recent.append(batch)
        if self.batches == 1:
            self.first = batch.summary
        return batch

    def position(self) -> partial[dict[str, Any]]:
        """Its JSON is made only for a save."""
        # But a collator may change samples, so all that it will get before then are summarized now.
        for batch in list(self.recent)[1 : None if self.has_ended else -1]:
            _ = batch.summary
        return partial(self._describe, list(self.recent), self.batches, self.has_ended)

    def _describe(self, recent: list[ReadBatch], batches: int, has_ended: bool) -> dict[str, Any]:
        has_anchor = len(recent) == self.recent.maxlen
        return {
            "epoch": self.epoch,
            "batches": batches,
            "has_ended": has_ended,
            "state": _storable(recent[0].state) if has_anchor else None,
            "recent": [batch.summary for batch in recent[has_anchor:]],
            "first": self.first,
            "was_changed": self.was_changed
            or self._attributes != _attributes_of(self._source.stream),
        }

    def _begin(self) -> Iterator[Any]:
        seed_generators(self._source.seed, "stream", self.epoch)
        # A chain stays at its end, where the stream's own iterator might begin again.
        self._samples = itertools.chain(iter(self._source.stream))
        return self._samples


def _storable(state: Any) -> Any:
    try:
        state_json.dumps(state)
    except TrainerError:
        notice("the stream's state_dict is not JSON, so a resume reads the stream again.", True)
        return None
    return state


def _attributes_of(stream: Any) -> dict[str, Any]:
    attributes = getattr(stream, "__dict__", {})
    return {
        k: repr(v) if isinstance(v, int | float | str) else id(v) for k, v in attributes.items()
    }
