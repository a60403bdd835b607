"""Text as people save it: compressed or not, in any common encoding, with any line ends."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes

from .limits import MAX_BYTES, MAX_DEPTH, MAX_LINE, require_within
from .options import DataError

_ENCODINGS = [
    *("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    "cp1252",  # The library cannot tell code pages apart by a name or two, so it is offered one.
]
_BLOCK, _EXCERPT = 2**10, 2**14
# A continuation byte of UTF-8, or the second half of a pair of UTF-16 in either byte order.
_MID_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)
_GZIP, _ZSTANDARD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(_GZIP):
                yield gzip.GzipFile(fileobj=file)
            elif file.peek(4).startswith(_ZSTANDARD):
                import pyarrow

                yield io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
            else:
                yield file
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from None


def unpacked_size(path: Path) -> int:
    """It is exact only up to the limit, where the unpacking stops."""
    with open_bytes(path) as file:
        if isinstance(getattr(file, "raw", None), io.FileIO):  # It is not compressed.
            return path.stat().st_size
        blocks = iter(partial(file.read, 2**24), b"")
        return sum(map(len, islice(blocks, MAX_BYTES // 2**24 + 1)))


def _excerpt(path: Path) -> bytes:
    """A corpus is too large to hold, so this is its start and where it first leaves ASCII."""
    with open_bytes(path) as file:
        blocks = islice(iter(partial(file.read, _BLOCK), b""), 2**18)
        excerpt = next(blocks, b"")
        if excerpt.isascii():
            excerpt += next(dropwhile(bytes.isascii, blocks), b"")
        excerpt += file.read(_EXCERPT)
        if not file.read(1):
            return excerpt
    # It must end between two characters, which in UTF-32 have four bytes.
    ends = (end for end in range(len(excerpt) - 4, 0, -4) if not _MID_CHARACTER.match(excerpt, end))
    return excerpt[: next(ends, None)]


def _rank(match: CharsetMatch) -> tuple[bool, bool, bool, bool, CharsetMatch]:
    """By itself, the library takes some tables of prices for UTF-16, and some UTF-8 for cp1252."""
    lines = str(match).count("\n")
    has_nul_in_each_line = str(match).count("\0") >= max(1, lines)
    return (
        has_nul_in_each_line,
        not lines,
        match.encoding != "utf_8",
        match.encoding != "cp1252",
        match,
    )


def _encoding_of(path: Path, notes: list[str]) -> str:
    matches = from_bytes(
        _excerpt(path), threshold=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    match = min(matches, key=_rank, default=None)
    if match is None:
        raise DataError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Set --encoding, such as cp1251, "
            "koi8-r, cp932 or gb18030, or save it as CSV, JSON Lines, Parquet or xlsx."
        )
    if match.encoding == "utf_8":
        return "utf-8-sig"
    words = " ".join([word for word in str(match).split() if not word.isascii()][:3])
    notes.append(f'read {path.name} as {match.encoding}, which gives "{words:.40}" (--encoding)')
    return match.encoding


@contextmanager
def open_text(
    path: Path, encoding: str | None, notes: list[str] | None = None
) -> Iterator[io.TextIOWrapper]:
    encoding = encoding or _encoding_of(path, [] if notes is None else notes)
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError:
        with open_bytes(path) as file:
            lines = enumerate(lines_of(path, io.TextIOWrapper(file, encoding, "replace")), 1)
            line = next((number for number, text in lines if "\ufffd" in text), 1)
        raise DataError(
            f"{path}, line {line}, is not text in {encoding}. Mend that line, or set --encoding."
        ) from None
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise DataError(f"There is no --encoding {encoding}. Try utf-8 or cp1252.") from None


def lines_of(path: Path, file: io.TextIOBase) -> Iterator[str]:
    """Refuses a line over the limit without reading the rest of it."""
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            require_within(f"{path}, line {number},", len(line), MAX_LINE, "characters in a line")
        yield line


def parse_json(path: Path, text: str, first_line: int = 1) -> Any:
    try:
        value = json.loads(text, strict=False)
    except ValueError as error:  # A number of too many digits has neither a line nor a `msg`.
        line, reason = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise DataError(f"{path}, line {line}, is not valid JSON: {reason}.") from None
    except RecursionError:
        depth = MAX_DEPTH + 1
    else:
        depth, level = 0, [value]
        while level := [each for each in level if isinstance(each, (list, dict))]:
            depth += 1
            level = [v for each in level for v in (each.values() if type(each) is dict else each)]
    require_within(f"{path}, line {first_line},", depth, MAX_DEPTH, "levels of nesting")
    return value


def json_lines(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each record with its line number."""
    for number, line in enumerate(lines, 1):
        if line := line.strip("\ufeff\x1a\0 \t\n"):
            yield number, parse_json(path, line, number)
