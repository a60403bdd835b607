"""An object in a store as a file to read, of which only the bytes that are asked for move."""

import io
import os
from typing import Any, BinaryIO

from ..errors import TrainerError
from .downloads import temporary_copy
from .path import Location, StorePath


def open_for_reading(path: Location, read_ahead: int = io.DEFAULT_BUFFER_SIZE) -> BinaryIO:
    """Each request to a store fetches at least `read_ahead` bytes."""
    if not isinstance(path, StorePath):
        return path.open("rb")
    if path.is_link:
        return temporary_copy(path).open("rb")
    return io.BufferedReader(_Reader(path), read_ahead)


class _Reader(io.RawIOBase):
    def __init__(self, path: StorePath) -> None:
        found = path.stat()
        if found is None:
            raise FileNotFoundError(path.url)
        self._path, self._found, self._position = path, found, 0
        self.name = path.url

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._found.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self._position
        end = max(start, min(start + len(target), self._found.size))

        def take(offset: int, part: bytes) -> None:
            target[offset - start : offset - start + len(part)] = part

        self._path.read_parts(start, end, take)
        if self._path.stat() != self._found:  # The bytes may be of another version.
            raise TrainerError(f"{self._path} changed while it was being read. Try again.")
        self._position = end
        return end - start
