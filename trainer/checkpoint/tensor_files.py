"""Write and read safetensors a tensor at a time.

The library's own writer needs them all in memory. Its reader maps the file, whose pages then count
as this rank's memory, and to open it anew for each tensor takes quadratic time.
"""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import TrainerError

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""The shape and type of each tensor in a file, in the order in which they will be written."""

TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()} | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
}
_LONGEST_HEADER = 100_000_000  # the format's own limit


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    type_name: str
    start: int
    size: int

    @property
    def dtype(self) -> torch.dtype:
        return _TYPES[self.type_name]

    def read(self, file: Any) -> torch.Tensor:
        if self.type_name not in _TYPES:
            raise TrainerError(f"{file.name} has a tensor of {self.type_name}. Convert it first.")
        if math.prod(self.shape) * self.dtype.itemsize != self.size:
            raise TrainerError(f"{file.name} has a tensor whose bytes do not fit its shape.")
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        file.seek(self.start)
        if self.size and file.readinto(tensor.view(-1).view(torch.uint8).numpy()) != self.size:
            raise TrainerError(f"{file.name} was cut short while it was being read.")
        return tensor


def read_header(file: Any) -> dict[str, StoredTensor]:
    header = _header_of(file)
    header.pop("__metadata__", None)
    tensors, first_byte = {}, file.tell()
    for name, each in header.items():
        start, end = each["data_offsets"]
        tensors[name] = StoredTensor(
            tuple(each["shape"]), each["dtype"], first_byte + start, end - start
        )
    return tensors


def read_metadata(file: Any) -> dict[str, str]:
    return _header_of(file).get("__metadata__") or {}


def _header_of(file: Any) -> dict[str, Any]:
    size = int.from_bytes(file.read(8), "little")
    if size > _LONGEST_HEADER:
        raise ValueError("it does not begin with a header")
    return json.loads(file.read(size))


def widest_first(layout: Layout) -> Layout:
    """In this order, every tensor starts at a multiple of its element's size."""
    return dict(sorted(layout.items(), key=lambda entry: -entry[1][1].itemsize))


class DurableFile:
    """A file that knows its checksum, and is on the disk once it is finished.

    It holds back a failure until then, so that its rank stays in step with the others.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.size, self.digest = path, 0, hashlib.sha256()
        self._failure: OSError | None = None
        try:
            self._file = path.open("wb", buffering=0)
        except OSError as error:
            self._failure = error

    def write(self, data: Any) -> None:
        left = memoryview(data)
        self.digest.update(left)
        self.size += left.nbytes
        try:
            while left.nbytes and not self._failure:
                left = left[self._file.write(left) :]
        except OSError as error:
            self._failure = error
            self._file.close()

    def finish(self) -> dict[str, Any]:
        if self._failure:
            raise self._failure
        with self._file:
            os.fsync(self._file.fileno())
        return {"size": self.size, "sha256": self.digest.hexdigest()}


class TensorFile(DurableFile):
    def __init__(self, path: Path, layout: Layout, metadata: dict[str, str] | None = None) -> None:
        super().__init__(path)
        header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
        offset = 0
        for name, (shape, dtype) in layout.items():
            end = offset + math.prod(shape) * dtype.itemsize
            header[name] = {
                "dtype": TYPE_NAMES[dtype],
                "shape": shape,
                "data_offsets": [offset, end],
            }
            offset = end
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self.write(len(text).to_bytes(8, "little") + text)

    def add(self, tensor: torch.Tensor) -> None:
        if tensor.numel():
            self.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
