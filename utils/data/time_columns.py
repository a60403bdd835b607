"""Find a table's time, whether it is one column, several, a counter or absent."""

import re

import numpy as np
import pandas as pd

from .grid import plain_name
from .options import DataError
from .tables import Table
from .values import looks_like, read_numbers, read_times

_PARTS = ("year", "month", "day", "hour", "minute", "second")
_TIME_NAMES = (
    r"(.* )?(date|datetime|timestamp|unix|unixtime)( .*)?|(unix )?time|ts|t|epoch|period|step"
)
_COUNTER_NAMES = r"no\.?|nr|#|id|row|row (id|number)|index|idx|unnamed:? \d+|index level 0"


def recognise_time(table: Table, spared: set[str]) -> tuple[list[str], list[str]]:
    """The columns to take the time from, and all that tell the time or merely count the rows."""
    columns = [column for column in table.frame if column not in spared]
    dates = [column for column in columns if looks_like(table, column, "date")]
    clocks = [column for column in columns if looks_like(table, column, "clock")]
    parts = [found for part in _PARTS if (found := table.find(part)) in columns and found]
    parts = [part for part in parts if part not in dates + clocks]
    stamps, counters = [], []
    for column in columns:
        if column in dates + clocks + parts:
            continue
        numbers = pd.to_numeric(table.text(column), errors="coerce").to_numpy(np.float64)
        name, steps = plain_name(column), np.diff(numbers)
        if len(steps) < 2 or np.isnan(numbers).mean() > 0.5:
            continue
        never_turns = max((steps >= 0).mean(), (steps <= 0).mean()) > 0.9 and steps.any()
        is_unix = never_turns and any(1e9 < np.nanmin(numbers) / unit < 2.2e9 for unit in (1, 1e3))
        if is_unix or (re.fullmatch(_TIME_NAMES, name) and (never_turns or "date" in name)):
            stamps.append(column)
        elif (
            (np.abs(steps) == 1).all()
            and abs(steps.sum()) == len(steps)
            or re.fullmatch(_COUNTER_NAMES, name)
            and len(np.unique(numbers)) == len(numbers)
        ):
            counters.append(column)

    chosen: list[str] = []
    if dates:
        chosen = dates[:1]
        if not table.text(dates[0]).str.contains(r"[1-9]\d?:\d\d").any():
            chosen += clocks[:1] or [p for p in parts if plain_name(p) in _PARTS[3:]]
    elif parts and plain_name(parts[0]) == "year":
        chosen = parts
    elif stamps:
        chosen = stamps[:1] + clocks[:1]
    else:
        parts = []  # an hour or a month by itself is an ordinary feature
    return chosen, dates + clocks + parts + stamps + counters


def read_time(table: Table, columns: list[str]) -> pd.Series:
    """Timestamps, or plain numbers where the column only orders the rows."""
    first, *others = columns
    if plain_name(first) == "year" or len(others) > 1 and not looks_like(table, first, "date"):
        return _from_parts(table, columns)
    numbers = None if looks_like(table, first, "date") else read_numbers(table, first)
    if numbers is None:
        time = read_times(table, first, table.text(first))
    else:
        time = _from_numbers(pd.Series(numbers, table.frame.index), plain_name(first))
    for column in others:
        if time.dtype.kind != "M":
            raise DataError(
                f'{table.source}: "{first}" is not a date, so no time of day can follow it.'
            )
        if looks_like(table, column, "clock"):
            text = table.text(column)
            time += read_times(
                table, column, ("1970-01-01 " + text).mask(text == "", "")
            ) - pd.Timestamp(0)
        else:
            unit = plain_name(column) if plain_name(column) in _PARTS[3:] else "hour"
            time += pd.to_timedelta(read_numbers(table, column, required=True), unit).to_numpy()
    return time


def _from_numbers(numbers: pd.Series, name: str) -> pd.Series:
    low, high = numbers.min(), numbers.max()
    for unit, per_second in (("s", 1), ("ms", 1e3), ("us", 1e6), ("ns", 1e9)):
        if low / per_second > 3e8 and high / per_second < 4e9:
            return pd.to_datetime(numbers, unit=unit)
    if low > 18000000 and high < 22000000:
        dates = pd.to_datetime(
            numbers.astype("Int64").astype(str), format="%Y%m%d", errors="coerce"
        )
        if dates.notna().sum() == numbers.notna().sum():
            return dates
    if (
        low > 20000 and high < 70000 and re.search("date|time|day", name)
    ):  # a spreadsheet's day count
        return pd.to_datetime(numbers, unit="D", origin="1899-12-30").dt.round("s")
    return numbers


def _from_parts(table: Table, columns: list[str]) -> pd.Series:
    parts = pd.DataFrame({"month": 1, "day": 1}, table.frame.index)
    for position, column in enumerate(columns[: len(_PARTS)]):
        part = plain_name(column) if plain_name(column) in _PARTS else _PARTS[position]
        numbers = read_numbers(table, column, required=part != "month")
        if numbers is None:
            names = pd.to_datetime(table.text(column).str[:3], format="%b", errors="coerce")
            numbers = names.dt.month.to_numpy()
        parts[part] = numbers
    if "year" not in parts:
        raise DataError(
            f"{table.source}: give --time_column as year, month, day, hour, in that order."
        )
    is_whole = parts.notna().all(axis=1)
    time = pd.to_datetime(parts.fillna(1), errors="coerce")
    if (invalid := time.isna() & is_whole).any():
        raise table.error(columns[-1], invalid, f"does not make a date with {', '.join(columns)}.")
    return time.where(is_whole)
