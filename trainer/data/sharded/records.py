"""A record on its way from the process that reads it to the one that transforms it."""

import io
import itertools
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from ...torch_internals import new_shared_bytes

_LEAST_SHARED_BYTES = 2**17
"""On average, in a record. Smaller ones go through a pipe as fast."""


class InSharedMemory(NamedTuple):
    """Bytes that pass between the processes of one machine without being copied."""

    block: torch.Tensor
    start: int
    end: int

    def view(self) -> memoryview:
        return self.block.numpy()[self.start : self.end].data


class Record(NamedTuple):
    shard: int
    """Its shard's place in the stream's list."""
    number: int
    """Its own place in that shard."""
    content: bytes | InSharedMemory
    """Packed once, so that the processes in between only pass bytes on. It is never stored."""
    is_transformed: bool = False

    def for_another_rank(self) -> "Record":
        if isinstance(self.content, bytes):
            return self
        return self._replace(content=bytes(self.content.view()))


def in_shared_memory(records: list[Record]) -> list[Record]:
    """Small ones stay as they are."""
    contents = [record.content for record in records if isinstance(record.content, bytes)]
    ends = list(itertools.accumulate(map(len, contents), initial=0))
    if ends[-1] <= _LEAST_SHARED_BYTES * len(records):
        return records
    block = new_shared_bytes(ends[-1])
    shared = []
    for record, content, start, end in zip(records, contents, ends, ends[1:], strict=False):
        place = InSharedMemory(block, start, end)
        place.view()[:] = content
        shared.append(record._replace(content=place))
    return shared


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()


def unpack(content: bytes | InSharedMemory) -> Any:
    return pickle.loads(content if isinstance(content, bytes) else content.view())


class _Pickler(pickle.Pickler):
    """torch would pack the whole tensor that a row is a view of, and slowly."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        # A tensor of one element counts as contiguous with any stride, which `view` refuses.
        flat = value.detach().cpu().resolve_conj().contiguous().as_strided([value.numel()], [1])
        return _tensor_from, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _tensor_from(content: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not content.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(content).view(dtype).view(shape)
