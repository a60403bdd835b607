"""`read_shard`: the records of a tar, Parquet or JSON Lines file, on a disk or in a store."""

import gzip
import io
import json
import os
import re
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

from ...store.path import StorePath, locate
from ...store.reader import open_for_reading

_READ_AHEAD = 2**22
_GZIP, _ZSTANDARD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_ZSTANDARD_PADDING = b"\x2a\x4d\x18"
"""After its first byte, this marks a skippable frame. pzstd begins a file with one."""
_COMPRESSED_NAME = re.compile(r"\.(t?gz|zst|zstd)(\?.*)?$", re.IGNORECASE)
_PARQUET_ROWS = 64
"""How many are turned into Python's objects at a time."""


@contextmanager
def open_shard(shard: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A path or a URL as a binary file. gzip and Zstandard are unpacked as they are read."""
    place = locate(str(shard))
    with ExitStack() as files:
        if isinstance(place, StorePath) and place.is_link:
            # A copy of each shard would fill the disk.
            file: Any = io.BufferedReader(files.enter_context(_request(place.url)), _READ_AHEAD)
        else:
            file = files.enter_context(open_for_reading(place, _READ_AHEAD))
        start = file.peek(4)[:4]
        if not start and _COMPRESSED_NAME.search(str(shard)):
            raise ValueError("it has no bytes, as after a failed download")
        if start.startswith(_GZIP):
            file = files.enter_context(gzip.GzipFile(fileobj=file))
        elif start == _ZSTANDARD or start[1:] == _ZSTANDARD_PADDING:
            import pyarrow

            file = files.enter_context(
                io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
            )
        yield file


def read_shard(shard: str | os.PathLike[str]) -> Iterator[Any]:
    """By its name's ending. A damaged or incomplete file raises an error, and never ends early."""
    name = re.sub(r"(\.(gz|zst|zstd))?(\?.*)?$", "", str(shard).lower(), count=1)
    suffix = name.rpartition(".")[2]
    if suffix not in _READERS:
        raise ValueError(
            "read_shard takes tar, Parquet and JSON Lines files. Give ShardedStream your own `read`"
        )
    with open_shard(shard) as file:
        yield from _READERS[suffix](file)


def _request(url: str) -> Any:
    from urllib.request import urlopen

    return urlopen(url, timeout=60)


def _tar_records(file: BinaryIO) -> Iterator[dict[str, Any]]:
    """As in WebDataset: the files of a record are neighbours, and differ only in their endings."""
    record: dict[str, Any] = {}
    source: Any = _ForwardOnly(file)
    with tarfile.TarFile(fileobj=source) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            folder, slash, name = member.name.removeprefix("./").rpartition("/")
            if member.islnk() or member.issym():
                raise ValueError(
                    f"{member.name} is a link. Pack it with tar --dereference --hard-dereference"
                )
            content = archive.extractfile(member) if member.isfile() else None
            if content is None or name.startswith("."):  # such as the ._ files of macOS
                continue
            stem, _, ending = name.partition(".")
            if record and record["__key__"] != folder + slash + stem:
                yield record
                record = {}
            if ending.lower() in record:
                raise ValueError(f"it has {member.name} twice")
            record |= {"__key__": folder + slash + stem, ending.lower(): content.read()}
    # tarfile takes a header that is missing or garbled for the archive's end, which is zeros.
    if source.last_read != bytes(tarfile.BLOCKSIZE):
        raise ValueError("the archive is cut short or damaged")
    while file.read(_READ_AHEAD):  # A compressed file's checksum stands at its end.
        pass
    if record:
        yield record


class _ForwardOnly:
    """Lets tarfile read from any stream, and shows what it has read last."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._position = file, 0
        self.last_read = b""

    def read(self, size: int) -> bytes:
        self.last_read = self._file.read(size)
        self._position += len(self.last_read)
        return self.last_read

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self.read(position - self._position)

    def seekable(self) -> bool:
        return True


def _parquet_records(file: BinaryIO) -> Iterator[dict[str, Any]]:
    from pyarrow.parquet import ParquetFile

    if not file.seekable():  # Its index stands at its end.
        file = io.BytesIO(file.read())
    # With a buffer's size, a column is read a page at a time, and not a row group at a time.
    table = ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    for batch in table.iter_batches(_PARQUET_ROWS, use_threads=False):
        yield from batch.to_pylist()


def _json_records(file: BinaryIO) -> Iterator[Any]:
    # json knows an encoding by a file's first bytes.
    encoding = json.detect_encoding(file.peek(4)[:4])  # type: ignore[attr-defined]
    for number, line in enumerate(io.TextIOWrapper(file, encoding), 1):
        if line := line.strip("\ufeff\x1a \t\n"):
            try:
                yield json.loads(line, strict=False)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not valid JSON ({error.msg})") from None


def _json_array_or_lines(file: BinaryIO) -> Iterator[Any]:
    is_array = file.peek(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"[")  # type: ignore[attr-defined]
    return iter(json.load(file)) if is_array else _json_records(file)


_READERS = {
    **dict.fromkeys(["tar", "tgz"], _tar_records),
    "parquet": _parquet_records,
    **dict.fromkeys(["jsonl", "ndjson"], _json_records),
    "json": _json_array_or_lines,
}
