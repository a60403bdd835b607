"""Columns that may be a time which was not recognised. Each is a question to the user."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from .dates import MONTHS, parse_clock
from .grid import plain_name
from .options import DataError
from .tables import Table, is_gap

_WEEKDAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_NAMED = {name: number for names in (MONTHS, _WEEKDAYS) for number, name in enumerate(names)}
_TIMES_OF_DAY = {"morning", "noon", "midday", "afternoon", "evening", "night", "day", "am", "pm"}
_KEY_NAMES = re.compile(
    r"\b(id|no|nr|code)\b|store|shop|item|product|sku|dept|station|site|sensor|meter|machine|device"
    "|unit|series|region|zone|area|city|customer|user|client|group|channel|line|route|room|plant"
)
_ROWS = 2000
"""So many are enough to see a direction."""


def refuse_backward_columns(table: Table, columns: Iterable[str]) -> None:
    """For a table without a time, whose rows would be learnt in the file's order."""
    for column in columns:
        text = table.text(column).head(_ROWS)
        if _runs_backwards(text[~is_gap(table, text)].tolist()):
            raise DataError(
                f'{table.source}: "{column}" runs steadily backwards, from {text.iloc[0]!r:.40}, '
                "but is no known kind of time. If the newest rows come first, set --time_column "
                "reverse. If the oldest do, set --time_column none."
            )


def _runs_backwards(cells: list[str]) -> bool:
    """Of two numbers in a cell, either may be the year. A clock or a month may start over."""
    keys = list(map(_numbers_in, cells))
    for ordered in (keys, [key[::-1] for key in keys]):
        pairs = [(a, b) for a, b in zip(ordered, ordered[1:], strict=False) if a and b and a != b]
        falls, distinct = sum(b < a for a, b in pairs), len(set(ordered))
        if distinct >= 4 and falls >= min(0.9, 1 - 1 / distinct) * len(pairs) - 0.5 and falls >= 4:
            return True
    return False


def _numbers_in(cell: str) -> tuple[float, ...]:
    if re.search(r"(?i)\d:\d|\d ?[ap]\.?m\b", cell) and (clock := parse_clock(cell)):
        return (clock[0],)
    if re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", cell):
        return (float(cell.replace(",", ".")),)
    words = re.findall(r"\d+|[a-z]+", cell.lower())
    return tuple(
        int(w) if w.isdigit() else _NAMED[w[:3]] for w in words if w.isdigit() or w[:3] in _NAMED
    )


def refuse_keys_of_a_day(table: Table, keys: list[str], time: list[str]) -> None:
    """For the columns that were found to tell the series apart."""
    for column in keys:
        values = table.text(column).drop_duplicates().str.lower()
        if _divide_a_day(values) and not _KEY_NAMES.search(plain_name(column)):
            raise DataError(
                f'{table.source}: "{column}" tells apart the rows of one date, and may be the time '
                f"of day. If it is the hour, set --time_column {' '.join(time)} {column}. If it "
                f"names series, set --series_column {','.join(keys)}. To keep the file's order, "
                "set --time_column none."
            )


def _divide_a_day(values: pd.Series) -> bool:
    if values.isin(_TIMES_OF_DAY).all():
        return True
    digits = values.str.extract(r"^\D{0,5}(\d+(?:\.\d+)?)(?:\D{0,5}|-\d+h?)$")[0]
    numbers = np.sort(digits.astype("float64").to_numpy())
    steps = np.diff(numbers)
    if np.isnan(numbers).any() or not steps[0] or (steps != steps[0]).any():
        return False
    fills_a_day = len(numbers) * steps[0] in (24, 48, 96, 144, 288, 1440, 2400, 86400)
    are_opening_hours = len(numbers) >= 6 and numbers[0] > 1 and numbers[-1] <= 24
    return bool(fills_a_day or are_opening_hours)
