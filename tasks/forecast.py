"""Forecast a column of any table from the rows before it."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import nn

from networks.lstm import LSTMForecaster
from trainer import (
    TrainConfig,
    TrainerError,
    already_collated,
    notice,
    notify,
    require_at_least,
    setting,
    warn,
)
from trainer.config import SchedulerName
from trainer.config.limits import require_at_most
from utils.data.cache import digest
from utils.data.grid import plain_name
from utils.data.leaks import revealing_features, shared_rows
from utils.data.options import DataError
from utils.data.series import Roles, assign_roles, describe, is_future, tidy
from utils.data.sources import content_key
from utils.data.tables import read_table
from utils.data.windows import Scaler, Windows, following_labels
from utils.plots import plot_forecast

from . import migrate
from .data_cache import Entry, FileConfig
from .file_task import FileTask
from .shipped_data import WEATHER


@dataclass
class ForecastDataConfig(FileConfig):
    target_column: str | None = setting(None, describes_weights=True)
    """The column to forecast. Without `train_data`: temp, in the weather data that ships."""
    feature_columns: list[str] = field(default_factory=list)
    """The columns to read besides the target. Unset: all but times, row numbers and free text."""
    time_column: list[str] = field(default_factory=list)
    """A column, several (year month day), or the file's order: none, reverse. Unset: found."""
    series_column: str | None = None
    """The column that tells series apart, or several: store,item. Unset: found if times repeat."""
    window: int = setting(24, describes_weights=True)
    """How many rows the model reads."""
    horizon: int = setting(1, describes_weights=True)
    """How many rows ahead it predicts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "window horizon")


@dataclass
class ForecastConfig(ForecastDataConfig):
    hidden: int = setting(64, describes_weights=True)
    """The width of the LSTM."""
    layers: int = setting(1, describes_weights=True)
    """The depth of the LSTM."""
    dropout: float = 0.0
    """Dropout before the last layer."""

    global_batch_size: int = 64
    micro_batch_size: int | None = 32
    eval_batch_size: int | None = 512
    learning_rate: float = 3e-3
    weight_decay: float = 0.1
    scheduler: SchedulerName = "cosine"
    warmup: float = 0.05
    max_grad_norm: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.train_by_default(max_epochs=8)
        require_at_most(self, 10**4, "layers")
        require_at_most(self, 10**6, "hidden")
        require_at_least(self, 1, "hidden layers")


class ForecastData(FileTask):
    """Reads a table into windows, and writes predictions. The model and its loss are a subclass's.

    The model predicts the change from the last value, so it starts out at persistence. In a
    subclass that has other data, and so never calls `read_windows`, all of this stands aside.
    """

    config_class: ClassVar[type[TrainConfig]] = ForecastDataConfig
    held_out_name = "held_out.parquet"
    roles: Roles = None  # type: ignore[assignment]
    """None until the training data has been prepared, or a stored state has been loaded."""
    scaler: Scaler = None  # type: ignore[assignment]
    """None until it has been fitted to the training rows, or a stored state has been loaded."""
    future_windows: Windows | None = None
    splits_future_rows = False
    """Whether the rows after the last target count in the split. A stored run says so."""

    def prepare_data(self) -> None:
        classes = (each for each in type(self).__mro__ if each not in ForecastData.__mro__)
        members = (value for each in classes for value in vars(each).values())
        functions = map(inspect.unwrap, filter(inspect.isfunction, members))
        used = {name for function in functions for name in function.__code__.co_names}
        if "read_windows" in used:
            super().prepare_data()
            return
        defaults = ForecastDataConfig()
        of_tables = vars(defaults).keys() - vars(TrainConfig()).keys()
        for name in sorted({*of_tables, "train_data", "eval_data", "predict_data"} - used):
            if getattr(self.config, name) != getattr(defaults, name):
                warn(f"--{name} is set, but only read_windows would use it.")

    def source(self, split: str) -> str:
        return WEATHER if split == "train" and not self.config.train_data else super().source(split)

    def prepare(self, split: str) -> Entry:
        config, source = self.config, self.source(split)
        if split == "eval" and not config.eval_data:
            return Path(source), {"report": []}
        target = config.target_column or ("temp" if source == WEATHER else None)
        named = (config.feature_columns, config.time_column, config.series_column)
        known = self.roles if split != "train" or config.init_from else None

        if split == "train" and known and any(named):
            notice("with --init_from, the columns keep the roles that they had there.")

        def build(folder: Path) -> dict[str, Any]:
            own = [*known.numbers, *known.categories, *known.time] if known else [target]
            table = read_table(source, config, own, layout=known.layout if known else ())
            if not (known or target):
                raise DataError(f"Set --target_column to one of {', '.join(table.frame)}.")
            roles = replace(known) if known else assign_roles(table, target or "", *named)
            rows = tidy(table, roles)
            rows.to_parquet(folder / "rows.parquet")
            leaks = [] if known else revealing_features(rows, roles.numbers)
            return {"roles": asdict(roles), "report": describe(rows, roles) + table.notes + leaks}

        key = [content_key(source, config), asdict(known) if known else [target, named]]
        folder, found = self.data_cache.entry("forecast", key, build)
        if split == "train":
            self.roles = Roles(**found["roles"])
        return folder / "rows.parquet", found

    def overlap(self) -> list[str]:
        training, evaluation = (pd.read_parquet(self.prepare(s)[0]) for s in ("train", "eval"))
        columns = ["series", "time", "n0"] if self.roles.time else list(training.columns[1:])
        if not self.roles.time:  # a single row may well come twice, but hardly a run of them
            training, evaluation = (
                pd.concat([rows[columns].shift(step) for step in range(8)], axis=1)[7:]
                for rows in (training, evaluation)
            )
            return shared_rows(training, evaluation, "runs of 8 evaluation rows")
        if training["time"].dtype.kind == evaluation["time"].dtype.kind:
            evaluation["time"] = evaluation["time"].astype(training["time"].dtype)
        return shared_rows(training[columns], evaluation[columns], "evaluation rows")

    def read_windows(self, split: str) -> Windows | None:
        """A batch has "history", the scaled "change" to predict, and "last" and "actual" values."""
        config = self.config
        if self.data_cache.skips(split):
            return None
        rows = pd.read_parquet(self.prepared_path(split))
        scored = rows.pop("scored").to_numpy() if "scored" in rows else np.ones(len(rows), bool)
        if split != "predict" and self.data_cache.holds_out:
            is_counted = pd.Series(~is_future(rows) | self.splits_future_rows)
            by_series = is_counted.groupby(rows["series"])
            first_held = np.floor(by_series.transform("sum") * (1 - config.eval_fraction))
            is_held = (by_series.cumcount() >= first_held).to_numpy()
            scored = is_held if split == "eval" else ~is_held
        if split == "train" and self.scaler is None:
            self.scaler = Scaler.fit(rows[scored], self.roles)
        if self.data_cache.is_held_out(split):
            self.run_files.keep(self.held_out_name, rows.assign(scored=scored).to_parquet)

        windows = Windows(
            rows, self.scaler, config.window, config.horizon, None if split == "predict" else scored
        )
        if not len(windows):
            raise DataError(
                f"The {split} data is too short: {scored.sum()} rows give no window of "
                f"{config.window} rows with a known {self.roles.target}. Lower --window."
            )
        if not self.data_cache.is_held_out(split):
            for line in self.scaler.unseen(rows, self.roles):
                notify(f"  {line}")
        if short := sorted(set(rows["series"]) - set(rows["series"].iloc[windows.ends])):
            notify(f"  {split}: {len(short)} series give no window, such as {short[0]} (--window)")
        if split == "predict":
            self.predicted = (following_labels(rows), rows)
            self.future_windows = windows if is_future(rows).any() else None
            self.has_filled_future = False
            notify(f"The first {config.window} rows of a series are only read, not predicted.")
        elif config.mode == "train":
            notify(
                f"  {split}: {len(windows)} windows; {scored.sum() - len(windows)} more rows "
                "lack a target or a history"
            )
        content = pd.util.hash_pandas_object(rows.drop(columns="row")).sum()
        windows.fingerprint = digest(int(content), config.window, config.horizon)
        return windows

    def build_collator(self) -> Any:
        return already_collated if self.scaler else super().build_collator()

    def forecast(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """In the data's own units."""
        return batch["last"][:, None] + model(batch["history"]).double() * self.scaler.change

    def with_future_forecasts(
        self, model: nn.Module, batch: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """A window that reaches into the future rows reads the forecasts for them."""
        if (windows := self.future_windows) is None:
            return batch

        def like_batch(other: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return {name: value.to(batch[name]) for name, value in other.items()}

        if not self.has_filled_future:  # on every rank alike, as a sharded model needs them all
            windows.fill_future(lambda other: self.forecast(model, like_batch(other)))
            self.has_filled_future = True
        return batch | like_batch(windows.ending_at(batch["end"].cpu()))

    def predict_step(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> Mapping[str, Any]:
        if not self.scaler:
            return super().predict_step(model, batch)
        batch = self.with_future_forecasts(model, batch)
        (labels, rows), ends = self.predicted, batch["end"].tolist()
        columns: dict[str, Any] = {}
        if self.roles.series:
            columns["series"] = rows["series"].iloc[ends].tolist()
        columns["time" if self.roles.time else "row"] = [labels[end] for end in ends]
        for step, values in enumerate(self.forecast(model, batch).T, 1):
            columns["prediction" if step == 1 else f"prediction_{step}"] = values
        columns["actual"] = [None if np.isnan(v) else v for v in batch["actual"][:, 0].tolist()]
        return columns

    def report_predictions(self, path: Path) -> dict[str, float]:
        if not self.scaler:
            return {}
        table = pd.read_csv(path, usecols=["actual", "prediction"])
        plot_forecast(
            table["actual"], table["prediction"], self.roles.target, path.with_suffix(".png")
        )
        errors = (table["prediction"] - table["actual"]).dropna()
        return {"rmse": errors.pow(2).mean() ** 0.5} if len(errors) else {}

    def task_state(self) -> dict[str, Any]:
        if not self.scaler:
            return {}
        return {
            "roles": asdict(self.roles),
            "scaler": asdict(self.scaler),
            "splits_future_rows": self.splits_future_rows,
        }

    def load_task_state(self, state: dict[str, Any]) -> None:
        if "roles" not in state:  # It is a subclass's own.
            return
        state = migrate.forecast_state(state)
        self.roles, self.scaler = Roles(**state["roles"]), Scaler(**state["scaler"])
        if not self.config.init_from:
            self.splits_future_rows = state["splits_future_rows"]
        asked = self.config.target_column
        if asked and plain_name(asked) != plain_name(self.roles.target):
            raise TrainerError(
                f'These weights forecast "{self.roles.target}", not --target_column {asked}. '
                "To start afresh, use another --output_dir or --overwrite."
            )


class Forecast(ForecastData):
    """The whole task, for any backend. Each *_train.py spells out the same program, to edit."""

    config_class = ForecastConfig

    def build_dataset(self, split: str) -> Windows | None:
        return self.read_windows(split)

    def build_model(self) -> nn.Module:
        config = self.config
        return LSTMForecaster(
            self.scaler.width, config.hidden, config.layers, config.horizon, config.dropout
        )

    def training_step(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        is_known = ~batch["change"].isnan()
        errors = (model(batch["history"]) - batch["change"].nan_to_num()) * is_known
        return (errors.square().sum(1) / is_known.sum(1)).mean()

    def eval_step(
        self, model: nn.Module, batch: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        return {
            "prediction": self.forecast(model, batch),
            "actual": batch["actual"],
            "last": batch["last"],
        }

    def compute_metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        from sklearn.metrics import mean_absolute_error, root_mean_squared_error

        is_known = ~outputs["actual"].isnan()
        actual, predicted = outputs["actual"][is_known], outputs["prediction"][is_known]
        persistence = outputs["last"][:, None].expand_as(is_known)[is_known]
        if not predicted.isfinite().all():
            predicted_error = {"rmse": np.nan, "mae": np.nan}
        else:
            predicted_error = {
                "rmse": root_mean_squared_error(actual, predicted),
                "mae": mean_absolute_error(actual, predicted),
            }
        return {
            "loss": (predicted_error["rmse"] / self.scaler.change) ** 2,
            **predicted_error,
            "persistence_rmse": root_mean_squared_error(actual, persistence),
        }
