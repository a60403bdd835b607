"""Text as people save it: compressed or not, in any common encoding, with any line ends."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from .limits import MAX_DEPTH, MAX_LINE, require_within
from .options import DataError

_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
"""In order of preference. The library's own ranking takes some short UTF-8 for a code page, and
cannot tell code pages apart by a name or two, so it is offered only one."""
_GZIP, _ZSTANDARD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_WIDE = ["utf_32", "utf_16_le", "utf_16_be"]
_BINARY = re.compile(r"(?s)(?=.*\0).*[\x01-\x08]")
_FOREIGN_WORD = re.compile(r"[^\W\0-\x7f]{4,}")
"""Any bytes fit a code page, but no Western word has four accented letters in a row."""
_BEYOND_ASCII = re.compile(rb"[\0\x80-\xff][^\n]{0,4095}[\x80-\xbf]{0,3}")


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


def is_compressed(path: Path) -> bool:
    with open_bytes(path), path.open("rb") as file:
        return file.read(4).startswith((_GZIP, _ZSTANDARD))


def _sample(path: Path) -> tuple[bytes, bytes]:
    """The first line beyond plain ASCII, and what follows it: a corpus is too large."""
    with open_bytes(path) as file:
        for block in islice(iter(partial(file.read, 2**20), b""), 256):
            if not block.isascii() or b"\0" in block:
                block += file.read(2**16)
                found = next(_BEYOND_ASCII.finditer(block))
                line = block[: found.start()].rpartition(b"\n")[2][-200:] + found[0]
                line += b"\n" * (len(line) % 2)  # no half of a wide character
                return line, block[found.start() :][: 2**16]
    return b"", b""


def _is_foreign(line: str, more: bytes) -> bool:
    text = more.decode("cp1252", "replace")
    foreign = sum(map(len, _FOREIGN_WORD.findall(text)))
    return bool(_FOREIGN_WORD.search(line)) or foreign > len(re.findall(r"[^\W\0-\x7f]", text)) / 2


def detect_encoding(path: Path, notes: list[str] | None = None) -> str:
    sample, more = _sample(path)
    is_wide = 0 in sample[:2]
    fits = from_bytes(sample, cp_isolation=_WIDE if is_wide else _ENCODINGS, threshold=99)
    match = min(fits, key=lambda m: m if is_wide else _ENCODINGS.index(m.encoding), default=None)
    text, is_legacy = str(match), match is not None and match.encoding == "cp1252"
    if match is None or _BINARY.match(text) or (is_legacy and _is_foreign(text, more)):
        raise DataError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Set --encoding, such as cp1251, "
            "koi8-r, cp932 or gb18030, or save it as CSV, JSON Lines, Parquet or xlsx."
        )
    if is_legacy and notes is not None:
        words = " ".join(re.findall(r"\w{0,9}[^\0-\x7f]+\w{0,9}", text)[:3])
        notes.append(f'read {path.name} as cp1252, which gives "{words:.40}" (--encoding)')
    return match.encoding.replace("utf_8", "utf-8-sig")


@contextmanager
def open_text(
    path: Path, encoding: str | None, notes: list[str] | None = None
) -> Iterator[io.TextIOWrapper]:
    encoding = encoding or detect_encoding(path, notes)
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError:
        with open_bytes(path) as file:
            lines = enumerate(lines_of(path, io.TextIOWrapper(file, encoding, "replace")), 1)
            line = next((number for number, text in lines if "\ufffd" in text), 1)
        raise DataError(
            f"{path}, line {line}, is not text in {encoding.removesuffix('-sig')}. "
            "Mend that line, or set --encoding."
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


def parse_json(text: str, place: str) -> Any:
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        depth = MAX_DEPTH + 1
    else:
        depth, level = 0, [value]
        while level := [each for each in level if isinstance(each, (list, dict))]:
            depth += 1
            level = [v for each in level for v in (each.values() if type(each) is dict else each)]
    require_within(place, depth, MAX_DEPTH, "levels of nesting")
    return value


def json_lines(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each record with its line number."""
    for number, line in enumerate(lines, 1):
        if line := line.strip("\ufeff\x1a\0 \t\n"):
            place = f"{path}, line {number},"
            try:
                yield number, parse_json(line, place)
            except DataError:
                raise
            except ValueError as error:
                reason = getattr(error, "msg", error)
                raise DataError(f"{place} is not valid JSON: {reason}.") from None
