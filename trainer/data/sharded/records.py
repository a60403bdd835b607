"""A record on its way from the process that reads it to the one that transforms it."""

import io
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch


class Record(NamedTuple):
    shard: int
    """Its shard's place in the stream's list."""
    number: int
    """Its own place in that shard."""
    content: bytes
    """Packed once, so that the processes in between only pass bytes on. It is never stored."""
    is_transformed: bool = False


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()


def unpack(content: bytes) -> Any:
    return pickle.loads(content)


class _Pickler(pickle.Pickler):
    """torch would pack the whole tensor that a row is a view of, and slowly."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        flat = value.detach().cpu().contiguous().reshape(-1)
        return _tensor_from, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _tensor_from(content: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not content.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(content).view(dtype).view(shape)
