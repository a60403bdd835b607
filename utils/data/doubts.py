"""Columns that may be a time which was not recognised. Each is a question to the user."""

import itertools
import re

import numpy as np
import pandas as pd

from .dates import MONTHS, parse_clock
from .grid import plain_name
from .tables import Table, is_gap
from .time_columns import names_a_time

_WEEKDAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_NAMED = {name: number for names in (MONTHS, _WEEKDAYS) for number, name in enumerate(names)}
_TIMES_OF_DAY = "(?:morning|noon|midday|afternoon|evening|night|day|[ap]m?)"
_KEY_NAMES = re.compile(
    r"\b(id|no|nr|code)\b|store|shop|item|product|sku|dept|station|site|sensor|meter|machine|device"
    "|unit|series|region|zone|area|city|customer|user|client|group|channel|line|route|room|plant"
)
_ROWS = 2000
"""So many changes of a value are enough to see a direction."""


def refuse_backward_columns(table: Table, columns: list[str]) -> None:
    """For a table without a time, whose rows would be learnt in the file's order."""
    changes = {}
    for column in columns:
        text = table.text(column)
        text = text[text != text.shift()].head(_ROWS)
        changes[column] = text[~is_gap(table, text)].tolist()
    named = [c for c in columns if names_a_time(c) or plain_name(c) in ("cycle", "season")]
    if any(_runs_backwards(changes[column][::-1], is_a_time=True) for column in named):
        return  # A time runs forwards.
    for column, cells in changes.items():
        if _runs_backwards(cells, is_a_time=column in named):
            raise table.question(
                f'"{column}" runs steadily backwards, from {cells[0]!r:.40}, but is no known kind '
                "of time. If the newest rows come first, set --time_column reverse. If the oldest "
                "do, set --time_column none."
            )


def _runs_backwards(cells: list[str], is_a_time: bool) -> bool:
    """Of two numbers in a cell, either may be the year. A clock or a month may start over."""
    keys = list(map(_numbers_in, cells))
    for ordered in (keys, [key[::-1] for key in keys]):
        falls = [b < a for a, b in itertools.pairwise(ordered) if a and b and a != b]
        if all(falls) and len(falls) >= (1 if is_a_time else 4):
            return True
        distinct = len(set(ordered))
        is_long = distinct >= 4 and len(falls) >= 12
        if is_long and sum(falls) >= min(0.9, 1 - 1 / distinct) * len(falls) - 0.5:
            return True
    return False


def _numbers_in(cell: str) -> tuple[float, ...]:
    if re.search(r"(?i)\d:\d|\d ?[ap]\.?m\b", cell) and (clock := parse_clock(cell)):
        return (clock[0],)
    if re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", cell):
        return (float(cell.replace(",", ".")),)
    if numbers := re.findall(r"\d+", cell):
        return tuple(map(int, numbers))
    return (_NAMED[cell[:3].lower()],) if cell[:3].lower() in _NAMED else ()


def refuse_keys_of_a_day(table: Table, keys: list[str], names: list[str], time: pd.Series) -> None:
    """For the columns that were found to tell the series apart. `names` are those of the time."""
    steps = time.drop_duplicates().sort_values().diff()
    if time.dtype.kind != "M" or steps.median() != pd.Timedelta(days=1):
        return
    for column in keys:
        values = table.text(column).drop_duplicates().str.lower()
        if _divide_a_day(values) and not _KEY_NAMES.search(plain_name(column)):
            as_numbers = "" if values.str.isdigit().all() else "write it as a number, and "
            raise table.question(
                f'"{column}" tells apart the rows of one date, and may be the time of day. If it '
                f"is the hour, {as_numbers}set --time_column {' '.join(names)} {column}. If it "
                f"names series, set --series_column {','.join(keys)}. To keep the file's order, "
                "set --time_column none."
            )


def _divide_a_day(values: pd.Series) -> bool:
    if values.str.fullmatch(_TIMES_OF_DAY).all():
        return True
    digits = values.str.extract(r"^\D{0,5}(\d+(?:\.\d+)?)(?:\D{0,5}|\D{1,3}\d+h?)$")[0]
    numbers = np.sort(digits.astype("float64").to_numpy())
    steps = np.diff(numbers)
    if np.isnan(numbers).any() or not steps[0] or (steps != steps[0]).any():
        return False
    # The day on which the clocks go back has 25 hours.
    fills_a_day = len(numbers) * steps[0] in (24, 25, 48, 50, 96, 144, 288, 1440, 2400, 86400)
    are_opening_hours = len(numbers) >= 6 and numbers[0] > 1 and numbers[-1] <= 24
    return bool(fills_a_day or are_opening_hours)
