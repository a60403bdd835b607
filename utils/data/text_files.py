"""Text as people save it: gzipped or not, in any common encoding, with any line ends."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .options import DataError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from None


def detect_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        start = file.read(4096)
        for mark, encoding in _MARKS.items():
            if start.startswith(mark):
                return encoding
        odd, even = start[1::2].count(0), start[0::2].count(0)
        if max(odd, even) > len(start) / 8 > 8 * min(odd, even):
            return "utf-16-le" if odd > even else "utf-16-be"
        if b"\0" in start and re.search(rb"[\x01-\x08]", start):
            raise DataError(f"{path} is not text. Save it as CSV, JSON Lines, Parquet or xlsx.")
        decoder, chunk = codecs.getincrementaldecoder("utf-8")(), start
        has_utf8 = False
        while True:
            has_utf8 = has_utf8 or (not chunk.isascii() and _UTF8_LETTER.search(chunk) is not None)
            try:
                decoder.decode(chunk, final=not chunk)
            except UnicodeDecodeError:
                # Damaged UTF-8 stays UTF-8, so that reading it names the line.
                return "utf-8-sig" if has_utf8 else "cp1252"
            if not chunk:
                return "utf-8-sig"
            chunk = file.read(2**20)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    encoding = encoding or detect_encoding(path)
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError:
        with open_bytes(path) as file:
            lines = enumerate(io.TextIOWrapper(file, encoding, errors="replace"), 1)
            line = next((number for number, text in lines if "\ufffd" in text), 1)
        raise DataError(
            f"{path}, line {line}, is not valid {encoding.removesuffix('-sig')}. "
            "Mend that line, or set --encoding."
        ) from None
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise DataError(f"There is no --encoding {encoding}. Try utf-8 or cp1252.") from None


def json_lines(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each record with its line number."""
    for number, line in enumerate(lines, 1):
        if line := line.strip("\ufeff\x1a\0 \t\n"):
            try:
                yield number, json.loads(line, strict=False)
            except ValueError as error:
                reason = getattr(error, "msg", error)
                raise DataError(f"{path}, line {number}, is not valid JSON: {reason}.") from None
