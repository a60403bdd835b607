"""Tokenize a corpus of any size into one file, in flat memory."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .cache import cached
from .grid import plain_name
from .labelled_text import find_text_column
from .leaks import warn_of_shared
from .limits import MAX_LINE, require_within
from .options import DataError, ReadOptions
from .prepared_tokens import TOKENS, attended, require_known, tokens_in
from .records import parquet_errors
from .sources import content_key, resolve, suffix_of
from .tables import read_table
from .text_files import json_lines, lines_of, open_bytes, open_text
from .tokenizers import Tokenizer

_CHUNK = 2**18  # characters in one worker's hands
Piece = tuple[str | np.ndarray, bool]
"""Some text or a document's prepared tokens, and whether a document ends with it."""


def read_pieces(
    source: str, options: ReadOptions, column: str | None, notes: list[str] | None = None
) -> Iterator[Piece]:
    paths, notes = resolve(source, options), [] if notes is None else notes
    for path in paths:
        suffix = suffix_of(path)
        if suffix in (".jsonl", ".ndjson"):
            with open_text(path, options.encoding, notes) as file:
                for line, record in json_lines(path, lines_of(path, file)):
                    yield _document(record, column, f"{path}, line {line}"), True
        elif suffix == ".parquet":
            import pyarrow.parquet

            with open_bytes(path) as file, parquet_errors(path):
                for batch in pyarrow.parquet.ParquetFile(file).iter_batches(32):
                    for record in batch.to_pylist():
                        yield _document(record, column, str(path)), True
        elif suffix in (".csv", ".tsv", ".json", ".xlsx"):
            table = read_table(str(path), options, [column or "text"])
            if table.find(TOKENS) and (column == TOKENS or not table.find(column or "text")):
                records = table.frame.to_dict("records")
                yield from ((_document(record, column, str(path)), True) for record in records)
                continue
            found = find_text_column(table, column)
            notes += [f"the text of {path.name} is in {found} (--text_column)", *table.notes]
            yield from ((_field(text, found, str(path)), True) for text in table.text(found))
        else:
            with open_text(path, options.encoding, notes) as file:
                while text := file.read(_CHUNK) + file.readline(_CHUNK):
                    yield text, False
            yield "", len(paths) > 1


def _document(record: Any, column: str | None, place: str) -> str | np.ndarray:
    """A record that has both is read by its text, unless `column` names its tokens."""
    fields = record if isinstance(record, dict) else {}
    has_text = any(plain_name(name) == "text" for name in fields)
    if column is None and TOKENS in fields and not has_text:
        column = TOKENS
    if column and column in fields and (column == TOKENS or isinstance(fields[column], list)):
        return tokens_in(fields, column, place)[attended(fields, column, place)]
    return _field(record, column or "text", place)


def _field(record: Any, column: str, place: str) -> str:
    fields = record if isinstance(record, dict) else {column: record}
    for name, value in fields.items():
        if name == column or plain_name(name) == plain_name(column):
            if not isinstance(value, str | None):
                raise DataError(f'{place}: "{name}" is not text.')
            require_within(place, len(value or ""), MAX_LINE, "characters in a document")
            return value or ""
    raise DataError(f'{place} has no "{column}" (--text_column). It has: {", ".join(fields)}.')


def characters_in(source: str, options: ReadOptions, column: str | None) -> str:
    def build(folder: Path) -> dict[str, Any]:
        seen: set[str] = set()
        for text, ends_document in read_pieces(source, options, column):
            if not isinstance(text, str):
                raise DataError(f"{source} holds prepared tokens. Name their --tokenizer.")
            seen.update(text, "\n" * ends_document)
        return {"characters": "".join(sorted(seen))}

    return cached(options, "characters", [content_key(source, options), column], build)[1][
        "characters"
    ]


class Tokens:
    """A stretch of a file of tokens."""

    def __init__(self, path: Path, dtype: str, start: int, stop: int) -> None:
        self.path, self.dtype, self.start, self.stop = path, dtype, start, stop

    def __len__(self) -> int:
        return self.stop - self.start

    def split(self, tail: int) -> tuple["Tokens", "Tokens"]:
        middle = self.stop - tail
        return Tokens(self.path, self.dtype, self.start, middle), Tokens(
            self.path, self.dtype, middle, self.stop
        )

    def map(self) -> np.ndarray:
        """Map it anew for each batch: a lasting map would hold every page that it has touched."""
        return np.asarray(np.memmap(self.path, self.dtype, "r"))[self.start : self.stop]


def tokenize(
    source: str, options: ReadOptions, column: str | None, tokenizer: Tokenizer
) -> tuple[Tokens, dict[str, Any]]:
    """The source's tokens, and a count of its documents, tokens and unknown characters."""
    dtype = "uint16" if len(tokenizer) <= 2**16 else "uint32"

    def encode(pieces: list[Piece]) -> tuple[np.ndarray, int, int]:
        texts = [content for content, _ in pieces if isinstance(content, str)]
        encoded, parts = iter(tokenizer.encode(texts) if texts else ()), []
        for content, ends in pieces:
            if isinstance(content, str):
                parts.append(np.asarray(next(encoded), np.int64))
                parts.append(np.asarray(tokenizer.separator * ends, np.int64))
            else:  # They have whatever separator they were prepared with.
                require_known(content, len(tokenizer), source)
                parts.append(content)
        joined = np.concatenate(parts)
        return (
            joined[joined >= 0].astype(dtype),
            sum(ends for _, ends in pieces),
            int((joined < 0).sum()),
        )

    def build(folder: Path) -> dict[str, Any]:
        counts = {"tokens": 0, "documents": 0, "unknown": 0}
        notes: list[str] = []
        bar = tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, disable=None, leave=False)
        with bar, (folder / "tokens.bin").open("wb") as file:
            for tokens, documents, unknown in _in_parallel(
                encode, _chunks(read_pieces(source, options, column, notes))
            ):
                file.write(tokens.tobytes())
                for name, count in zip(counts, (len(tokens), documents, unknown), strict=True):
                    counts[name] += count
                bar.update(len(tokens))
        if counts["tokens"] < 2:
            raise DataError(f"{source} is empty: it has no text.")
        return {**counts, "notes": notes}

    key = [content_key(source, options), column, tokenizer.fingerprint]
    folder, counts = cached(options, "corpus", key, build)
    return Tokens(folder / "tokens.bin", dtype, 0, counts["tokens"]), counts


def shared_lines(
    training: list[str], evaluation: str, options: ReadOptions, column: str | None
) -> list[str]:
    """A warning if both have the same lines. Short ones, such as headings, come twice anyway."""

    def long_lines(source: str) -> Iterator[int]:
        for text, _ in read_pieces(source, options, column):
            if isinstance(text, str):
                yield from (hash(line.strip()) for line in text.split("\n") if len(line) >= 40)
            elif len(text) >= 10:
                yield hash(text.tobytes())

    def build(folder: Path) -> dict[str, Any]:
        unseen = set(itertools.islice(long_lines(evaluation), 2**20))
        total = len(unseen)
        for source in training:
            unseen.difference_update(long_lines(source))
        return {"shared": total - len(unseen), "total": total}

    key = [[content_key(source, options) for source in (*training, evaluation)], column]
    found = cached(options, "shared", key, build)[1]
    return warn_of_shared(found["shared"], found["total"], "long evaluation lines")


def _chunks(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    chunk: list[Piece] = []
    size = 0
    for piece in pieces:
        chunk.append(piece)
        size += len(piece[0]) + 1
        if size >= _CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _in_parallel(work: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    """In order, and never far ahead. Threads suffice, since the tokenizers release the GIL."""
    workers = min(16, os.cpu_count() or 1)
    pending: deque[Future] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
