"""The columns that tell a table's series apart."""

import itertools

import numpy as np
import pandas as pd

from .tables import Table
from .time_columns import names_a_time

_MOST_KEY_COLUMNS, _MOST_CANDIDATES = 4, 12


def are_few(repeats: np.ndarray) -> bool:
    """As few as a clock change or a row given twice would make."""
    return bool(repeats.sum() < 3 or repeats.mean() < 0.02)


def find_series(table: Table, time: pd.Series, spared: set[str]) -> list[str]:
    """The fewest columns that, with the time, tell every row from every other."""
    is_known = time.notna().to_numpy()
    steps = pd.factorize(time[is_known], sort=True)[0]
    if _repeats(steps, steps * 0).sum() < 3:
        return []
    most = 2 * np.bincount(steps).max()
    codes = {
        column: pd.factorize(table.text(column).str.lower()[is_known])[0]
        for column in table.frame
        if column not in spared and not names_a_time(column)  # 24 hours are not 24 series
    }
    columns = sorted((c for c in codes if 0 < codes[c].max() < most), key=lambda c: codes[c].max())

    nearly: tuple[str, ...] | None = None  # a key that leaves few repeats
    for size in range(_MOST_KEY_COLUMNS + 1):
        exact, near = {}, []
        for key in itertools.combinations(columns[: _MOST_CANDIDATES if size > 1 else None], size):
            series = steps * 0
            for column in key:
                series = pd.factorize(series * most + codes[column])[0]
            if series.max() >= most or (size > 1 and series.max() >= len(steps) / 3):
                continue  # enough columns tell any rows apart
            repeats = _repeats(steps, series)
            # Any measurement may happen to tell a few rows apart, but its "series" have holes.
            if not repeats.any() and (nearly is None or _are_unbroken(steps, series)):
                exact[key] = series
            elif are_few(repeats):
                near.append(key)
        if exact:
            return list(_without_rival(table, exact))
        nearly = next(iter(near), None) if nearly is None else nearly
    return list(nearly or ())


def _without_rival(table: Table, keys: dict[tuple[str, ...], np.ndarray]) -> tuple[str, ...]:
    best = min(keys, key=lambda key: keys[key].max())
    for key, series in keys.items():
        if series.max() == keys[best].max() and (series != keys[best]).any():
            rivals = f"by {','.join(best)} or by {','.join(key)}"
            raise table.question(f"the series may be told apart {rivals}. Set --series_column.")
    return best


def _repeats(steps: np.ndarray, series: np.ndarray) -> np.ndarray:
    return pd.Index(series * len(steps) + steps).duplicated()


def _are_unbroken(steps: np.ndarray, series: np.ndarray) -> bool:
    spans = pd.Series(steps).groupby(series).agg(["min", "max", "size"])
    is_unbroken = spans["max"] - spans["min"] < 1.02 * spans["size"]
    return bool(is_unbroken.all() and spans["size"].min() > 2)
