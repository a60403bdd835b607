"""The shards of a `datasets.IterableDataset`, for `ShardedStream.of`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import TrainerError


class ReadsAStream:
    """Reads one of its shards, by number."""

    def __init__(self, stream: Any) -> None:
        import datasets

        if not isinstance(stream, datasets.IterableDataset):
            raise TrainerError(
                f"ShardedStream.of takes a datasets.IterableDataset, not {type(stream).__name__}. "
                "Load one split with streaming=True, or call to_iterable_dataset(num_shards=...)."
            )
        self._stream, self._epoch = stream, 0
        self.count: int = stream.n_shards

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __call__(self, number: int) -> Iterator[Any]:
        from datasets.distributed import split_dataset_by_node

        shard = split_dataset_by_node(self._stream, rank=number, world_size=self.count)
        shard.set_epoch(self._epoch)
        return iter(shard)

    def fingerprint(self) -> str:
        """A `shuffle` without a seed would give each rank other shards under the same numbers."""
        return repr([each.bit_generator.state for each in _generators_in(self._stream)])


def _generators_in(value: object) -> Iterator[np.random.Generator]:
    if isinstance(value, np.random.Generator):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _generators_in(item)
    elif type(value).__module__ == "datasets.iterable_dataset":
        yield from _generators_in(list(vars(value).values()))
