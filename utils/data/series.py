"""A table as time series: each column's role, and the rows in time order."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .grid import plain_name
from .options import DataError
from .tables import Table
from .time_columns import read_time, recognise_time
from .values import read_numbers

MAX_CATEGORIES = 64


@dataclass
class Roles:
    target: str
    time: list[str]
    series: str | None
    numbers: list[str]
    """The numeric features, the target first."""
    categories: list[str]
    has_decimal_commas: bool = False


def assign_roles(
    table: Table, target: str, features: list[str], time: list[str], series: str | None
) -> Roles:
    """Check the columns that the user named, and work out the rest."""
    target = table.column(target, "--target_column")
    features = [table.column(name, "--feature_columns") for name in features]
    series = series and table.column(series, "--series_column")
    recognised, tells_time = recognise_time(table, {target, series or target})
    if time == ["none"]:
        time = []
    else:
        time = [table.column(name, "--time_column") for name in time] or recognised
    if time and not series:
        series = _find_series(table, time, {target, *time, *tells_time})
    roles = Roles(target, time, series, [target], [])

    unused = []
    for column in sorted(features or table.frame, key=plain_name):  # whatever the file's order
        if column == target:
            continue
        if not features and (column in time or column in tells_time):
            unused += [] if column in time else [f"{column} (time or row number)"]
        elif column != series and (numbers := read_numbers(table, column)) is not None:
            if np.isnan(numbers).all() and not features:
                unused.append(f"{column} (empty)")
            else:
                roles.numbers.append(column)
        elif (count := table.text(column).nunique()) > max(MAX_CATEGORIES, len(table.frame) / 2):
            if features:
                raise DataError(
                    f'{table.source}: "{column}" has {count} different texts, so is no category.'
                )
            unused.append(f"{column} (free text)")
        elif count > 1 or features:
            roles.categories.append(column)
        else:
            unused.append(f"{column} (constant)")
    if unused:
        table.notes.append(f"not features: {', '.join(unused)}")
    return roles


def _find_series(table: Table, time_columns: list[str], spared: set[str]) -> str | None:
    """Times that come again mean several series, told apart by a column with few values."""
    time = read_time(table, time_columns)
    repeats = time.duplicated() & time.notna()
    if repeats.mean() < 0.02 or repeats.sum() < 3:  # a clock change, or a row given twice
        return None
    counts = {c: table.text(c).nunique() for c in table.frame if c not in spared}
    for column in sorted(counts, key=lambda column: counts[column]):
        pairs = pd.DataFrame({"time": time, "series": table.text(column).str.lower()})
        if counts[column] <= 2 * time.value_counts().max() and pairs.duplicated().mean() < 0.02:
            return column
    raise table.error(
        time_columns[0],
        repeats,
        "is a time that came before. If there are several series, set --series_column. If the "
        "time takes more columns, set --time_column; to keep the file's order, --time_column none.",
    )


def tidy(table: Table, roles: Roles) -> pd.DataFrame:
    """The typed rows, series by series, oldest first. Features are n0, n1 ... and c0, c1 ..."""
    flag = "which the run was trained with"
    table.has_decimal_commas |= roles.has_decimal_commas
    time = None
    if roles.time:
        time = read_time(table, [table.column(name, flag) for name in roles.time])
        table.drop(time.isna(), "without a time")
        time = time.dropna()
    rows = pd.DataFrame({"row": np.arange(1, len(table.frame) + 1)})
    rows["series"] = table.keys(table.column(roles.series, flag)).to_numpy() if roles.series else ""
    for number, name in enumerate(roles.numbers):
        rows[f"n{number}"] = read_numbers(table, table.column(name, flag), required=True)
    for number, name in enumerate(roles.categories):
        text = table.keys(table.column(name, flag))
        rows[f"c{number}"] = text.mask(text.isin(table.options.missing_values), "").to_numpy()
    roles.has_decimal_commas = table.has_decimal_commas
    if time is None:
        return rows.sort_values(["series", "row"], ignore_index=True)

    rows["time"] = time.to_numpy()
    is_backwards = time.iloc[0] > time.iloc[-1]
    rows = rows.sort_values(["series", "time", "row"], ascending=[True, True, not is_backwards])
    steps = rows.groupby("series")["time"].diff().dropna()
    zero = steps * 0
    if repeated := int((steps == zero).sum()):
        table.notes.append(f"{repeated} rows repeat the time of the row before, and are kept")
    if len(steps) and (jumps := int((steps > steps.median() * 1.5).sum())):
        table.notes.append(f"time jumps ahead at {jumps} rows; a window counts rows, not time")
    return rows.reset_index(drop=True)


def describe(rows: pd.DataFrame, roles: Roles) -> list[str]:
    gaps = {name: rows[f"n{number}"].isna().sum() for number, name in enumerate(roles.numbers)}
    missing = ", ".join(f"{name} {count}" for name, count in gaps.items() if count)
    time = "the order of the rows"
    if roles.time:
        time = f"{', '.join(roles.time)}, from {rows['time'].min()} to {rows['time'].max()}"
    return [
        f"{len(rows)} rows"
        + (f", {rows['series'].nunique()} series by {roles.series}" if roles.series else ""),
        f"target: {roles.target}, mean {rows['n0'].mean():.6g}",
        f"time: {time}",
        f"numbers: {', '.join(roles.numbers)}",
        f"categories: {', '.join(roles.categories) or 'none'}",
        f"missing values: {missing or 'none'}",
    ]
