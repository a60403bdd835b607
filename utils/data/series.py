"""A table as time series: each column's role, and the rows in time order."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from .doubts import refuse_backward_columns, refuse_keys_of_a_day
from .grid import plain_name
from .series_keys import are_few, find_series
from .tables import Table
from .time_columns import read_time, recognise_time
from .values import read_numbers

MAX_CATEGORIES = 64
_FILE_ORDERS = (["none"], ["reverse"])


@dataclass
class Roles:
    target: str
    time: list[str]
    series: str | None
    """One column, or several with commas between them."""
    numbers: list[str]
    """The numeric features, the target first."""
    categories: list[str]
    has_decimal_commas: bool = False
    formats: dict[str, str] = field(default_factory=dict)
    """How the training file wrote its dates and numbers."""
    layout: list[int] = field(default_factory=list)
    """The training file's, as in `Table`."""
    is_newest_first: bool = False
    """For a table without a time."""


def assign_roles(
    table: Table, target: str, features: list[str], time: list[str], series: str | None
) -> Roles:
    """Check the columns that the user named, and work out the rest."""
    target = table.column(target, "--target_column")
    features = [table.column(name, "--feature_columns") for name in features]
    keys, order = table.columns(series, "--series_column"), time if time in _FILE_ORDERS else None
    named = [] if order else [table.column(name, "--time_column") for name in time]
    recognised, tells_time = recognise_time(table, {target, *keys}, choose=not time)
    time = [] if order else named or recognised
    asks = not (order or table.options.legacy_reading)
    if time and not keys:
        times = read_time(table, time)
        found = find_series(table, times, {target, *time, *tells_time})
        keys = [column for column in table.frame if column in found]
        if asks and keys:
            refuse_keys_of_a_day(table, keys, time, times)
    elif asks and not time:
        refuse_backward_columns(table, [c for c in table.frame if c not in (target, *keys)])
    roles = Roles(target, time, ",".join(keys) or None, [target], [], layout=table.layout)
    roles.is_newest_first = order == ["reverse"]

    unused = []
    for column in sorted(features or table.frame, key=plain_name):  # whatever the file's order
        if column == target:
            continue
        if not features and (column in time or column in tells_time):
            unused += [] if column in time else [f"{column} (time or row number)"]
        elif column not in keys and (numbers := read_numbers(table, column)) is not None:
            if np.isnan(numbers).all() and not features:
                unused.append(f"{column} (empty)")
            else:
                roles.numbers.append(column)
        elif (count := table.text(column).nunique()) > max(MAX_CATEGORIES, len(table.frame) / 2):
            if features:
                raise table.question(f'"{column}" has {count} different texts, so is no category.')
            unused.append(f"{column} (free text)")
        elif count > 1 or features:
            roles.categories.append(column)
        else:
            unused.append(f"{column} (constant)")
    if unused:
        table.notes.append(f"not features: {', '.join(unused)}")
    return roles


def tidy(table: Table, roles: Roles) -> pd.DataFrame:
    """The typed rows, series by series, oldest first. Features are n0, n1 ... and c0, c1 ..."""
    flag = "which the run was trained with"
    table.has_decimal_commas |= roles.has_decimal_commas
    table.formats = roles.formats | table.formats
    time = None
    if roles.time:
        time = read_time(table, [table.column(name, flag) for name in roles.time])
        table.drop(time.isna(), "without a time")
        time = time.dropna()
    keys = [table.keys(column) for column in table.columns(roles.series, flag)]
    columns: dict[str, Any] = {
        "row": np.arange(1, len(table.frame) + 1),
        "series": reduce(lambda left, right: left + " / " + right, keys).array if keys else "",
    }
    for number, name in enumerate(roles.numbers):
        columns[f"n{number}"] = read_numbers(table, table.column(name, flag), required=True)
    for number, name in enumerate(roles.categories):
        text = table.keys(table.column(name, flag))
        columns[f"c{number}"] = text.mask(text.isin(table.options.missing_values), "").array
    target = columns["n0"]
    if len(target) > 9 and target[-1] and np.isclose(target[-1], np.nansum(target[:-1]), 1e-6, 0):
        table.note("the last row is kept, though it is the sum of those above it (--skip_footer)")
    roles.has_decimal_commas, roles.formats = table.has_decimal_commas, table.formats
    if time is None:
        columns["row"] = columns["row"][::-1] if roles.is_newest_first else columns["row"]
        return pd.DataFrame(columns).sort_values(["series", "row"], ignore_index=True)

    rows = pd.DataFrame({**columns, "time": time.to_numpy()})
    is_backwards = time.iloc[0] > time.iloc[-1]
    ordered = rows.sort_values(["series", "time", "row"], ascending=[True, True, not is_backwards])
    steps = ordered.groupby("series")["time"].diff().dropna()
    if not steps.astype(bool).all():
        _report_repeats(table, table.column(roles.time[0], flag), rows)
    _report_disorder(table, rows)
    if len(steps) and (jumps := int((steps > steps.median() * 1.5).sum())):
        table.notes.append(f"time jumps ahead at {jumps} rows; a window counts rows, not time")
    return ordered.reset_index(drop=True)


def _report_repeats(table: Table, column: str, rows: pd.DataFrame) -> None:
    repeats = rows.duplicated(["series", "time"])
    each = repeats.groupby(rows["series"]).agg(["sum", "mean"])
    if not are_few(repeats) or ((each["sum"] >= 3) & (each["mean"] > 0.25)).any():
        raise table.error(
            column,
            repeats,
            "is a time that came before in its series. Name all the columns that tell the series "
            "apart, as in --series_column store,item. If the time takes more columns, set "
            "--time_column; to keep the file's order, --time_column none.",
        )
    table.notes.append(
        f"{repeats.sum()} rows repeat the time of the row before, and are kept, the first on "
        f"line {table.frame.index[repeats.argmax()][1]}"
    )


def _report_disorder(table: Table, rows: pd.DataFrame) -> None:
    before = rows.groupby("series")["time"].shift()
    turns = min(rows["time"] < before, rows["time"] > before, key=np.sum)
    if turns.any():
        table.note(
            f"{turns.sum()} rows are out of order, the first on line "
            f"{table.frame.index[turns.argmax()][1]}, and are sorted by time (--time_column)"
        )


def is_future(rows: pd.DataFrame) -> np.ndarray:
    """The rows after the last known target of their series."""
    return rows.groupby("series")["n0"].bfill().isna().to_numpy()


def describe(rows: pd.DataFrame, roles: Roles) -> list[str]:
    gaps = {name: rows[f"n{number}"].isna().sum() for number, name in enumerate(roles.numbers)}
    missing = ", ".join(f"{name} {count}" for name, count in gaps.items() if count)
    time = "the order of the rows" + ", reversed" * roles.is_newest_first
    if roles.time:
        time = f"{', '.join(roles.time)}, from {rows['time'].min()} to {rows['time'].max()}"
    future = is_future(rows).sum()
    return [
        f"{len(rows)} rows"
        + (f", {future} of them after the last known target" if future else "")
        + (f", {rows['series'].nunique()} series by {roles.series}" if roles.series else ""),
        f"target: {roles.target}, mean {rows['n0'].mean():.6g}",
        f"time: {time}",
        f"numbers: {', '.join(roles.numbers)}",
        f"categories: {', '.join(roles.categories) or 'none'}",
        f"missing values: {missing or 'none'}",
    ]
