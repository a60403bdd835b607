"""Identify a dataset by those parts of its samples that repeat when they are read twice.

This works whatever holds the data: a table, files, or a server. What does not repeat, such as a
randomly cropped picture, is left out.
"""

import math
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from ..data.batching import Fetcher, already_collated
from ..data.sample_summary import Summary, changed_fields, summarize
from ..data.seeding import seed_generators
from ..data.sharded.stream import ShardedStream
from .no_trace import reading_without_trace

_MOST_SAMPLES = 256
_SAMPLES_AT_ONCE = 16
_MOST_SHARD_NAMES = 10_000


def identify_samples(dataset: Any, before: dict[str, Any] | None, seconds: float) -> dict[str, Any]:
    """More entries for a dataset's fingerprint. `before` is the one that it will be compared with.

    A new run reads as many samples as it can in `seconds`. A resumed run reads the same ones.
    """
    if isinstance(dataset, ShardedStream):
        names = dataset.shard_names()  # They are kept to say which one is gone.
        return {"shards": names if len(names) <= _MOST_SHARD_NAMES else []}
    if hasattr(dataset, "fingerprint"):
        return {"is_declared": True}
    if isinstance(dataset, IterableDataset):
        return {"fields": {}}  # stream_resume.py compares its samples, as it finds its place.
    try:
        with reading_without_trace(dataset):
            return _repeating_fields(dataset, before or {}, seconds)
    except Exception:
        return {}  # Training reports a sample that cannot be read, if it gets there.


def _repeating_fields(dataset: Any, before: dict[str, Any], seconds: float) -> dict[str, Any]:
    count = min(len(dataset), before.get("samples_read", _MOST_SAMPLES))
    deadline = math.inf if "fields" in before else time.monotonic() + seconds / 2
    first, count = _read(dataset, count, "first", deadline)
    if "fields" in before and not changed_fields(before["fields"], first):
        return {"samples_read": count, "fields": before["fields"]}
    second, _ = _read(dataset, count, "second", math.inf)
    fields = {name: first[name] for name in first if first[name] == second.get(name)}
    return {"samples_read": count, "fields": fields}


def _read(dataset: Any, count: int, reading: str, deadline: float) -> tuple[Summary, int]:
    """The samples' summary, and the number of them that there was time for."""
    fetcher = Fetcher(dataset, already_collated, 0, "identity")
    indices, done = _spread(len(dataset), count), 0

    def samples() -> Iterator[Any]:
        nonlocal done
        while done < count and (done == 0 or time.monotonic() < deadline):
            portion = indices[done : done + _SAMPLES_AT_ONCE]
            read = fetcher.read(0, portion)
            yield from read if isinstance(read, list) else [read]
            done += len(portion)

    seed_generators("identity", reading)
    return summarize(samples()), done


def _spread(size: int, count: int) -> list[int]:
    """Different indices, of which any first few are spread over the whole dataset."""
    stride = max(1, round(0.618 * size))
    while math.gcd(stride, size) > 1:
        stride += 1
    return [number * stride % size for number in range(count)]
