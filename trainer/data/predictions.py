"""Write per-sample outputs as a CSV file that is safe to open in a spreadsheet."""

import csv
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import TrainerError
from ..store.atomic import replacing
from .outputs import Outputs

_NO_FORMULA = re.compile(r"[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?%?|[+-]+")
"""A signed number, or signs alone, leave a spreadsheet nothing to run."""


def with_same_columns(batches: Iterable[Outputs]) -> Iterator[Outputs]:
    """The same batches, each with its names in the first one's order."""
    columns: list[str] = []
    for outputs in batches:
        if columns and set(outputs) != set(columns):
            raise TrainerError("predict_step must return the same names for every batch.")
        columns = columns or list(outputs)
        yield {name: outputs[name] for name in columns}


def written_to(path: Path, batches: Iterable[Outputs]) -> Iterator[Outputs]:
    """Pass the batches on, and write each as it goes by. The file appears after the last."""
    with (
        replacing(path) as unfinished,
        tempfile.TemporaryFile("w+", newline="", encoding="utf-8", dir=path.parent) as file,
    ):
        writer, is_ascii = csv.writer(file), True
        for number, outputs in enumerate(batches):
            cells = (map(as_cell, _rows(values)) for values in outputs.values())
            rows = [tuple(map(as_cell, outputs))] * (number == 0) + list(zip(*cells, strict=True))
            is_ascii = is_ascii and all("".join(row).isascii() for row in rows)
            writer.writerows(rows)
            yield outputs
        file.seek(0)
        # Excel needs the mark to see UTF-8. Some programs trip over it, so ASCII goes without.
        with unfinished.open(
            "w", newline="", encoding="utf-8" if is_ascii else "utf-8-sig"
        ) as whole:
            shutil.copyfileobj(file, whole)


def _rows(values: Any) -> Any:
    return values.numpy() if isinstance(values, torch.Tensor) else values


def as_cell(value: Any) -> str:
    """A value as a spreadsheet's cell. Text that would run as a formula gets a leading quote."""
    if isinstance(value, torch.Tensor):
        value = value.numpy()[()]
    if isinstance(value, np.ndarray | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist())
    text = "" if value is None else str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    is_number = isinstance(value, int | float | np.number) or _NO_FORMULA.fullmatch(text)
    return f"'{text}" if is_formula and not is_number else text
