"""Cells that hold several labels, such as 0,2 or ["news", "sport"]."""

import ast
import re
from collections import Counter
from contextlib import suppress

import pandas as pd

from .options import DataError
from .tables import Table

SINGLE = "none"
"""The separator of a column with one label in each cell."""
_ITEM = r"-?\d+|'[^']*'|" + '"[^"]*"'
_FLAGS = re.compile(r"\[[01](?:\.0?)?(?:[,\s]+[01](?:\.0?)?){2,}\]")
"""A 0 or a 1 for each of three or more classes, as in [1, 0, 1]."""


def split_labels(cell: str, separator: str) -> list[str]:
    if separator == SINGLE:
        return [cell] if cell else []
    parts = cell.split(separator)
    if re.fullmatch(rf"\[\s*(?:(?:{_ITEM})(?:\s+|(?=\])))+\]", cell):  # NumPy writes no commas
        parts = [item[1:-1] if item[0] in "'\"" else item for item in re.findall(_ITEM, cell)]
    elif cell[:1] + cell[-1:] == "[]":
        parts = cell[1:-1].split(separator)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            parts = list(map(str, ast.literal_eval(cell)))
    parts = [re.sub(r"^(-?\d+)\.0+$", r"\1", part.strip()) for part in parts]
    return list(dict.fromkeys(filter(None, parts)))


def find_separator(table: Table, column: str, labels: pd.Series) -> str:
    """A sign separates labels if most of the parts also stand alone, as "Paris, Texas" does not."""
    cells = set(labels) - {""}
    if cells and all(map(_FLAGS.fullmatch, cells)):
        if all(cell.count("1") == 1 for cell in cells):
            return SINGLE
        raise DataError(
            f'{table.source}: "{column}" holds flags such as {max(cells):.40}. List the labels '
            "that a text has, as in [0, 2], or set --label_separator none for a class each."
        )
    if all(cell[0] + cell[-1] == "[]" for cell in cells):
        return "," if any(len(split_labels(cell, ",")) > 1 for cell in cells) else SINGLE
    for separator in ",;|":
        joined = sorted(cell for cell in cells if separator in cell)
        parts = Counter(part for cell in joined for part in split_labels(cell, separator))
        are_halves = all(re.fullmatch(r"-?\d+,(5|0+)", cell) for cell in joined)  # 3,5 stars
        if joined and not are_halves and len(parts.keys() & cells) > len(parts) / 2:
            return separator
        if joined:
            table.note(
                f'labels such as "{joined[0]:.40}" in {column} are one class each. If they are '
                f"several labels, set --label_separator '{separator}'"
            )
    are_lists = not any(re.search("[,;|]", cell) for cell in cells) and _has_spaced_lists(
        table, labels
    )
    return " " if are_lists else SINGLE


def _has_spaced_lists(table: Table, labels: pd.Series) -> bool:
    """A label may have several words, as "very good" does, so more is asked than of other signs."""
    cells = set(labels) - {""}
    joined = sorted(cell for cell in cells if " " in cell)
    words = Counter(word for cell in joined for word in cell.split())
    if not joined:
        return False
    are_all_alone, are_reused = words.keys() <= cells, max(words.values()) > 1
    if are_all_alone and are_reused:
        return True
    is_in_doubt = (
        (are_all_alone and not all(map(str.istitle, joined)))
        or (len(joined) > len(words) and len({len(cell.split()) for cell in cells}) > 1)
        or (len(joined) > max(20, len(labels) / 5) and are_reused)
    )
    if is_in_doubt:
        raise DataError(
            f'{table.source}: "{joined[0]:.40}" may be one label or several. Set --label_separator '
            "' ' or --label_separator none."
        )
    if words.keys() & cells:
        table.note(f'labels such as "{joined[0]:.40}" are one class each (--label_separator)')
    return False


def read_label_sets(labels: pd.Series, separator: str) -> list[list[str]]:
    """Each row's labels, sorted. Those that differ only in letter case are one."""
    spellings: dict[str, str] = {}
    sets = {
        cell: sorted({spellings.setdefault(p.casefold(), p) for p in split_labels(cell, separator)})
        for cell in sorted(set(labels))
    }
    return [sets[cell] for cell in labels.tolist()]
