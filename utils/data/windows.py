"""From tidy rows to a model's input: scaled features, and windows that are views of them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from .options import DataError
from .series import MAX_CATEGORIES, Roles, is_future


@dataclass
class Scaler:
    """Fitted on the training rows, and saved with the run."""

    means: list[float]
    deviations: list[float]
    change: float
    """The target's typical change from row to row. The model predicts in this unit."""
    categories: list[list[str]]
    cycles: list[str]
    """Which of the day, the week and the year the training rows cover well enough to learn."""

    @classmethod
    def fit(cls, rows: pd.DataFrame, roles: Roles) -> "Scaler":
        if rows["n0"].isna().all():
            raise DataError(f'The training rows have no value of "{roles.target}".')
        numbers = rows[[f"n{number}" for number in range(len(roles.numbers))]]
        change = rows.groupby("series")["n0"].diff().pow(2).mean() ** 0.5
        cycles = []
        if "time" in rows and rows["time"].dtype.kind == "M":
            span = (rows["time"].max() - rows["time"].min()) / np.timedelta64(1, "D")
            cycles = [name for name, days in _CYCLES.items() if span >= 2 * days]
        counts = [rows[f"c{number}"].value_counts() for number in range(len(roles.categories))]
        return cls(
            numbers.mean().fillna(0).tolist(),
            numbers.std().fillna(1).replace(0, 1).tolist(),
            float(change) if change > 0 else 1.0,
            [sorted(count.sort_index().nlargest(MAX_CATEGORIES).index) for count in counts],
            cycles,
        )

    @property
    def width(self) -> int:
        return len(self.means) + 1 + sum(map(len, self.categories)) + 2 * len(self.cycles)

    def features(self, rows: pd.DataFrame) -> torch.Tensor:
        """A gap takes the last value before it. An unseen category is all zeros."""
        filled = rows.groupby("series")[[f"n{number}" for number in range(len(self.means))]].ffill()
        columns = [
            (filled - self.means) / self.deviations,
            filled["n0"].groupby(rows["series"]).diff() / self.change,
        ]
        for number, values in enumerate(self.categories):
            found = rows[f"c{number}"].map(_category_key)
            columns += [found == _category_key(value) for value in values]
        for name in self.cycles:
            if rows["time"].dtype.kind != "M":
                raise DataError("The run was trained on dates, but this file's time is a number.")
            # In seconds, since nanoseconds reach back only to 1677.
            period = np.timedelta64(round(86400 * _CYCLES[name]), "s")
            turns = (rows["time"].to_numpy() - np.datetime64(0, "s")) / period
            columns += [np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)]
        stacked = np.column_stack([np.asarray(column, np.float32) for column in columns])
        return torch.from_numpy(np.nan_to_num(np.ascontiguousarray(stacked), copy=False))

    def unseen(self, rows: pd.DataFrame, roles: Roles) -> list[str]:
        """A line for each column with categories that are not among the kept ones."""
        lines = []
        for number, (name, kept) in enumerate(zip(roles.categories, self.categories, strict=True)):
            known = set(map(_category_key, kept))
            if new := [v for v in rows[f"c{number}"].unique() if _category_key(v) not in known]:
                lines.append(f"in {name}, these count as no category: {str(new)[1:-1]:.100}")
        return lines


def _category_key(text: str) -> str:
    """Shop 7 is 7.0 in a file where its column has a gap."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", text) if text.endswith(".0") else text.lower()


_CYCLES = {"day": 1.0, "week": 7.0, "year": 365.2425}


class Windows:
    """Each sample is `window` rows of one series, and the target in the `horizon` rows after them.

    `scored` marks the rows that may be targets. With None, every whole window is a sample.
    """

    def __init__(
        self, rows: pd.DataFrame, scaler: Scaler, window: int, horizon: int, scored: Any = None
    ) -> None:
        self.rows, self.scaler, self.window = rows, scaler, window
        self.fingerprint: str | None = None
        self.features = scaler.features(rows)
        by_series = rows.groupby("series")
        last = by_series["n0"].ffill()
        targets = rows["n0"] if scored is None else rows["n0"].where(scored)
        ahead = [targets.groupby(rows["series"]).shift(-step) for step in range(1, horizon + 1)]
        self.last = torch.tensor(last.to_numpy())
        self.actual = torch.tensor(np.column_stack(ahead))
        self.change = ((self.actual - self.last[:, None]) / scaler.change).float()

        usable = (by_series.cumcount() >= window - 1) & last.notna()
        if scored is not None:
            next_is_scored = pd.Series(scored).groupby(rows["series"]).shift(-1, fill_value=False)
            usable &= next_is_scored & ~self.actual.isnan().all(1).numpy()
        self.ends = torch.from_numpy(np.flatnonzero(usable))
        """The last row of each sample's window."""

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {name: value[0] for name, value in self.__getitems__([index]).items()}

    def __getitems__(self, indices: list[int]) -> dict[str, torch.Tensor]:
        """A whole batch at once, which is many times as fast as a sample at a time."""
        return self.ending_at(self.ends[torch.tensor(indices)])

    def ending_at(self, ends: torch.Tensor) -> dict[str, torch.Tensor]:
        every_window = self.features.unfold(0, self.window, 1).transpose(1, 2)
        return {
            "history": every_window[ends - (self.window - 1)],
            "change": self.change[ends],
            "last": self.last[ends],
            "actual": self.actual[ends],
            "end": ends,
        }

    def fill_future(self, forecast: Callable[[dict[str, torch.Tensor]], torch.Tensor]) -> None:
        """Give each future row its forecast as a target, row by row, for later windows to read."""
        scaler, future = self.scaler, pd.Series(is_future(self.rows))
        distance = torch.tensor(future.groupby(self.rows["series"]).cumsum().to_numpy())
        has_window = torch.zeros(len(future) + 1, dtype=torch.bool).index_fill(
            0, self.ends + 1, True
        )
        distance *= has_window[:-1]
        for step in distance[distance > 0].unique():
            rows = (distance == step).nonzero()[:, 0]
            self.last[rows] = values = forecast(self.ending_at(rows - 1))[:, 0].cpu()
            changes = (values - self.last[rows - 1]) / scaler.change
            self.features[rows, 0] = ((values - scaler.means[0]) / scaler.deviations[0]).float()
            self.features[rows, len(scaler.means)] = changes.float()


def following_labels(rows: pd.DataFrame) -> list[str | int]:
    """For each row, the time or number of the next in its series, also past the series' end."""
    if "time" not in rows:
        return rows.groupby("series")["row"].shift(-1).fillna(rows["row"] + 1).astype(int).tolist()
    following = rows.groupby("series")["time"].shift(-1)
    for _, time in rows.groupby("series")["time"]:
        following[time.index[-1]] = time.iloc[-1] + _usual_step(time.drop_duplicates().tail(20))
    if following.dtype.kind == "M":
        return following.astype(str).tolist()
    return [f"{value:.15g}" for value in following]


def _usual_step(recent: pd.Series) -> Any:
    """Months and working days are uneven, so the calendar comes before the median."""
    step = recent.diff().median()
    if recent.dtype.kind != "M" or len(recent) < 2:
        return step
    if len(recent) >= 3 and (frequency := pd.DatetimeIndex(recent, freq="infer").freq):
        return frequency
    if step >= pd.Timedelta(days=28):
        months = int((12 * recent.dt.year + recent.dt.month).diff().min())
        if recent.dt.is_month_end.all():
            return pd.offsets.MonthEnd(months)
        if recent.dt.day.nunique() == 1:
            return pd.DateOffset(months=months)
    return step
