"""Texts with labels: finding the two columns, splitting, and batching."""

import re
import unicodedata
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from .options import DataError
from .ragged import Ragged, pad
from .tables import Table

UNKNOWN = -1
"""The class of a row without a label, or with one that training never saw."""


def find_text_column(table: Table, name: str | None) -> str:
    if table.frame.shape[1] == 1 and (name is None or table.find(name, "0", "text")):
        return table.frame.columns[0]
    if name:
        return table.column(name, "--text_column")
    longest = max(table.frame, key=lambda column: table.text(column).head(1000).str.len().mean())
    return table.find("text") or longest


def find_label_column(table: Table, name: str | None, text_column: str) -> str:
    if name:
        return table.column(name, "--label_column")
    others = [column for column in table.frame if column != text_column]
    if found := table.find("label", "labels", "class", "target", "sentiment") or (
        others[0] if len(others) == 1 else None
    ):
        return found
    raise DataError(f"{table.source}: set --label_column to one of {', '.join(table.frame)}.")


def read_labels(table: Table, column: str) -> pd.Series:
    """Labels as text. A spreadsheet's 1.0 is 1, and an empty text is no label."""
    labels = table.keys(column).str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
    return labels.mask(labels.isin(table.options.missing_values), "")


def sorted_labels(labels: pd.Series) -> list[str]:
    names = sorted(set(labels) - {""})
    return sorted(names, key=int) if all(re.fullmatch(r"-?\d+", name) for name in names) else names


def hold_out(labels: pd.Series, fraction: float) -> np.ndarray:
    """Marks that share of each class. It is the same for every --seed, so runs can be compared."""
    generator, held = np.random.RandomState(0), np.zeros(len(labels), bool)
    for _, rows in sorted(labels.groupby(labels).indices.items()):
        held[generator.permutation(rows)[: min(len(rows) - 1, round(len(rows) * fraction))]] = True
    return held


def hash_words(text: str, limit: int) -> list[int]:
    """A number above zero for each word or sign. Chinese and Japanese count by the character."""
    text = unicodedata.normalize("NFKC", text).lower().replace("’", "'")
    words = re.findall(
        r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+(?:'\w+)?|[^\w\s]", text
    )
    return [zlib.crc32(word.encode(errors="replace")) % (2**31 - 1) + 1 for word in words[:limit]]


class LabelledTexts(torch.utils.data.Dataset):
    def __init__(
        self, tokens: Ragged, classes: np.ndarray, rows: np.ndarray, fingerprint: str
    ) -> None:
        self.tokens, self.classes, self.rows, self.fingerprint = tokens, classes, rows, fingerprint
        self.lengths = tokens.lengths[rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        return {"tokens": self.tokens[row], "label": self.classes[row], "row": row}


@dataclass
class PadToLongest:
    padding: int

    def __call__(self, samples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        tokens = pad([sample["tokens"] for sample in samples], self.padding)
        lengths = torch.tensor([len(sample["tokens"]) for sample in samples])
        return {
            "input_ids": tokens,
            "attention_mask": (torch.arange(tokens.shape[1]) < lengths[:, None]).long(),
            "label": torch.tensor(np.array([sample["label"] for sample in samples])),
            "row": torch.tensor([sample["row"] for sample in samples]),
        }
