"""metrics.jsonl, read a line at a time, so that memory does not grow with the run's length."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..store.atomic import replacing
from ..store.path import Location
from ..store.reader import open_for_reading

_READ_AHEAD = 2**20


def read_rows(path: Location) -> Iterator[dict[str, Any]]:
    """The rows that have a step. Someone else may have added others."""
    return (row for _, row in _lines(path) if _has_step(row))


def truncate(
    path: Path, step: int, awaits_evaluation: bool, source: Location | None = None
) -> None:
    """Keep the rows up to the checkpoint of `step`. They are `source`'s, or else the file's own."""
    with replacing(path) as unfinished, unfinished.open("wb") as file:
        is_past = step == 0
        for line, row in _lines(source or path):
            if _has_step(row):
                if awaits_evaluation and row["step"] == step:
                    is_past |= any(name.startswith("eval/") for name in row)
                if is_past or row["step"] > step:
                    continue
            file.write(line.rstrip() + b"\n")


def _lines(path: Location) -> Iterator[tuple[bytes, Any]]:
    with suppress(FileNotFoundError), open_for_reading(path, _READ_AHEAD) as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:  # a kill can tear the last line
                continue
            yield line, row


def _has_step(row: Any) -> bool:
    return isinstance(row, dict) and isinstance(row.get("step"), int | float)
