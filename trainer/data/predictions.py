"""Write per-sample outputs as a CSV file that is safe to open in a spreadsheet."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import TrainerError
from ..storage import replacing
from .evaluation import Outputs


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
    with replacing(path) as unfinished, unfinished.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for number, outputs in enumerate(batches):
            if number == 0:
                writer.writerow(map(as_cell, outputs))
            cells = (map(as_cell, _rows(values)) for values in outputs.values())
            writer.writerows(zip(*cells, strict=True))
            yield outputs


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
    is_number = isinstance(value, int | float | np.number) or re.fullmatch(r"-\d+(\.\d+)?", text)
    return f"'{text}" if is_formula and not is_number else text
