"""Texts with labels: finding the two columns, splitting, and batching."""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from .grid import plain_name
from .options import DataError
from .ragged import Ragged, pad
from .tables import Table

UNKNOWN = -1
"""The class of a row without a label, or with one that training never saw."""

_LABEL_NAMES = ("label", "labels", "class", "target", "sentiment")
_TEXT_NAMES = re.compile(
    r"((first|second|review|product) ?)?(text|title|headline|subject|summary|body|premise"
    r"|hypothesis|sentence|question|query|passage|abstract)( ?[12ab])?"
)


def find_text_column(table: Table, name: str | None, among: Sequence[str] = ()) -> str:
    if table.frame.shape[1] == 1 and (name is None or table.find(name, "0", "text")):
        return table.frame.columns[0]
    if name:
        return table.column(name, "--text_column")
    longest = max(among or table.frame, key=lambda c: table.text(c).head(1000).str.len().mean())
    return table.find("text") or longest


def find_text_columns(table: Table, names: str | None, label_name: str | None) -> list[str]:
    """One, or a pair, such as two sentences or a title and a text."""
    if table.options.legacy_reading or (names and "," not in names):
        return [find_text_column(table, names)]
    found = table.columns(names, "--text_column") or _columns_of_prose(table, label_name)
    if len(found) > 2:
        raise DataError(
            f"{table.source} has texts in {', '.join(found)}. Name one or two of them, as in "
            f"--text_column {found[-2]},{found[-1]}."
        )
    return found


def _columns_of_prose(table: Table, label_name: str | None) -> list[str]:
    """A second text has a text's name, or is the only column besides the first and the label."""
    label = table.find(*([label_name] if label_name else _LABEL_NAMES))
    counts = {column: table.text(column).nunique() for column in table.frame}
    others = [column for column in table.frame if column != label]
    if not label and len(others) == 2:  # The label is the one that repeats, however long it is.
        others = [column for column in others if counts[column] > max(counts.values()) / 2]
    main = find_text_column(table, None, among=others)

    def is_second_text(column: str) -> bool:
        cells = table.text(column).head(200)
        words = np.mean([len(re.findall(r"[\u3040-\u9fff]|[^\W\d]+", cell)) for cell in cells])
        rest = [each for each in table.frame if each not in (main, column)]
        if not rest or counts[column] <= counts[label or min(rest, key=counts.__getitem__)]:
            return False  # It may be the label, or another spelling of it.
        is_its_twin = re.sub("[12]", "", column) == re.sub("[12]", "", main) and not main.isdigit()
        if is_its_twin or _TEXT_NAMES.fullmatch(plain_name(column)):
            return bool(words > 0)
        return bool(len(rest) == 1 and words >= 2 and plain_name(main) != "text")

    return [c for c in table.frame if c == main or (c in others and is_second_text(c))]


def find_label_column(table: Table, name: str | None, text_columns: list[str]) -> str:
    others = [column for column in table.frame if column not in text_columns]
    found = table.column(name, "--label_column") if name else table.find(*_LABEL_NAMES)
    found = found or (others[0] if len(others) == 1 else None)
    if not others or found in text_columns:
        raise DataError(
            f"{table.source}: the labels need a column of their own, and {text_columns[0]} is the "
            "text. Check --text_column, --label_column and --delimiter."
        )
    if found is None:
        raise DataError(f"{table.source}: set --label_column to one of {', '.join(others)}.")
    return found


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


def hold_out_label_sets(label_sets: list[list[str]], fraction: float) -> np.ndarray:
    """Most sets of labels are too rare to split. So rows are sorted by their labels, the rarest
    first, and are then taken at even distances.
    """
    counts = Counter(label for labels in label_sets for label in labels)
    keys = [sorted((counts[label], label) for label in labels) for labels in label_sets]
    order = sorted(np.random.RandomState(0).permutation(len(keys)), key=keys.__getitem__)
    held = np.zeros(len(keys), bool)
    held[order] = np.diff(np.floor(np.arange(len(keys) + 1) * fraction)) > 0
    return held & np.array([not key or key[0][0] > 1 for key in keys])  # A label's only row stays.


def hash_pair(texts: Sequence[str], limit: int) -> list[int]:
    """Of one text or two. If they are too long together, the longer one is cut first."""
    first, *others = (hash_words(text, limit) for text in texts)
    second = others[0] if others else []
    return (first[: max(limit // 2, limit - len(second))] + second)[:limit]


def hash_words(text: str, limit: int) -> list[int]:
    """A number above zero for each word or sign. Chinese and Japanese count by the character."""
    text = unicodedata.normalize("NFKC", text).lower().replace("’", "'")
    words = re.findall(
        r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+(?:'\w+)?|[^\w\s]", text
    )
    return [zlib.crc32(word.encode(errors="replace")) % (2**31 - 1) + 1 for word in words[:limit]]


class LabelledTexts(torch.utils.data.Dataset):
    def __init__(
        self,
        tokens: Ragged,
        classes: np.ndarray,
        rows: np.ndarray,
        fingerprint: str,
        types: Ragged | None = None,
    ) -> None:
        """`types` tell an encoder which text of a pair each token is from."""
        self.types = types
        self.tokens, self.classes, self.rows, self.fingerprint = tokens, classes, rows, fingerprint
        self.lengths = tokens.lengths[rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        sample = {"tokens": self.tokens[row], "label": self.classes[row], "row": row}
        return sample | {"types": self.types[row]} if self.types else sample


@dataclass
class PadToLongest:
    padding: int

    def __call__(self, samples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        tokens = pad([sample["tokens"] for sample in samples], self.padding)
        lengths = torch.tensor([len(sample["tokens"]) for sample in samples])
        batch = {
            "input_ids": tokens,
            "attention_mask": (torch.arange(tokens.shape[1]) < lengths[:, None]).long(),
            "label": torch.tensor(np.array([sample["label"] for sample in samples])),
            "row": torch.tensor([sample["row"] for sample in samples]),
        }
        if "types" in samples[0]:
            batch["token_type_ids"] = pad([sample["types"] for sample in samples], 0)
        return batch
