"""Text as people save it: gzipped or not, in any common encoding, with any line ends."""

import codecs
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import charset_normalizer

from .limits import MAX_DEPTH, MAX_LINE, require_within
from .options import DataError

_ENCODINGS = {"utf_8": math.inf, "cp1252": 0.9}
"""In order of preference, with how much "chaos" each may show. Valid UTF-8 is no accident, but any
bytes are valid in a legacy code page. Few words cannot tell those apart, so one alone is tried."""
_WIDE_ENCODINGS = {"utf_16": math.inf, "utf_32": math.inf, "utf_16_le": 0.9, "utf_16_be": 0.9}


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from None


def _sample(path: Path) -> tuple[bytes, dict[str, float]]:
    """Some bytes and their possible encodings, as a corpus is too large to hand over whole."""
    with open_bytes(path) as file:
        start = file.read(4096)
        if start[:2] in (codecs.BOM_LE, codecs.BOM_BE) or start.count(0) > len(start) / 4:
            return start, _WIDE_ENCODINGS  # whose lines do not end at a byte
        file.seek(0)
        for _ in range(256):
            if not (block := file.read(2**20) + file.readline(2**21)).isascii():
                return next(line for line in block.splitlines() if not line.isascii()), _ENCODINGS
    return b"", _ENCODINGS


def detect_encoding(path: Path, notes: list[str] | None = None) -> str:
    sample, limits = _sample(path)
    matches = charset_normalizer.from_bytes(sample, cp_isolation=list(limits), threshold=99)
    fits = [match for match in matches if match.chaos < limits[match.encoding]]
    if (match := min(fits, key=lambda match: match.encoding != "utf_8", default=None)) is None:
        raise DataError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Set --encoding, such as cp1251, "
            "koi8-r, cp932 or gb18030, or save it as CSV, JSON Lines, Parquet or xlsx."
        )
    if match.encoding != "utf_8" and not match.bom and notes is not None:
        words = " ".join(re.findall(r"\w{0,9}[^\0-\x7f]+\w{0,9}", str(match))[:3])
        notes.append(
            f'read {path.name} as {match.encoding}, which gives "{words:.40}" (--encoding)'
        )
    return "utf-8-sig" if match.encoding == "utf_8" else match.encoding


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
            f"{path}, line {line}, is not valid {encoding.removesuffix('-sig')}. "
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
