"""The shards of a `datasets.IterableDataset`, for `ShardedStream.of`."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ...errors import TrainerError
from .readers import lasting_names


class ReadsAStream:
    """Reads one of its shards, by number."""

    def __init__(self, stream: Any) -> None:
        import datasets

        if not isinstance(stream, datasets.IterableDataset):
            raise TrainerError(
                f"ShardedStream.of takes a datasets.IterableDataset, not {type(stream).__name__}. "
                "Load one split with streaming=True, or call to_iterable_dataset(num_shards=...)."
            )
        self._stream = stream
        self.count: int = stream.n_shards
        methods = list(filter(None, map(_selects_across_shards, _parts_of(stream))))
        if methods and self.count > 1:
            raise TrainerError(
                f"ShardedStream.of reads each shard by itself, so the stream's {methods[0]} would "
                "select other rows than it does in the whole stream. Select whole files instead, "
                "use `filter`, or return the stream without ShardedStream."
            )

    def in_epoch(self, epoch: int) -> Callable[[int], Iterator[Any]]:
        return partial(self, epoch=epoch)

    def __call__(self, number: int, epoch: int = 0) -> Iterator[Any]:
        from datasets.distributed import split_dataset_by_node

        shard = split_dataset_by_node(self._stream, rank=number, world_size=self.count)
        shard.set_epoch(epoch)
        return iter(shard)

    def fingerprint(self) -> str:
        """A `shuffle` without a seed would give each rank other shards under the same numbers."""
        described = []
        for part in _parts_of(self._stream):
            if isinstance(part, np.random.Generator):
                described.append(str(part.bit_generator.state))
            for value in getattr(part, "kwargs", {}).values():
                described += _file_names_in(value)
        return hashlib.sha256(repr(described).encode()).hexdigest()


def _file_names_in(value: object) -> list[str]:
    if not isinstance(value, list):
        return []
    # datasets keeps a path either as it is, or as the first argument of a lazy FilesIterable.
    paths = [getattr(item, "args", [item])[0] for item in value]
    if not all(isinstance(path, str) for path in paths):
        return []
    # It writes a compressed file as "gzip://name::path".
    return lasting_names([path.rpartition("::")[2] for path in paths])


def _selects_across_shards(part: object) -> str | None:
    """The name under which a user knows this step, if its rows depend on all the shards."""
    if getattr(part, "stopping_strategy", None) in ("first_exhausted", "all_exhausted"):
        return "interleaving"
    methods = {"TakeExamplesIterable": "`take`", "SkipExamplesIterable": "`skip`"}
    return methods.get(type(part).__name__)


def _parts_of(value: object) -> Iterator[object]:
    """The steps that a stream is made of, and their random generators."""
    if isinstance(value, np.random.Generator):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _parts_of(item)
    elif type(value).__module__ == "datasets.iterable_dataset":
        yield value
        yield from _parts_of(list(vars(value).values()))
