"""Train on XLA devices, such as TPUs. Edit this file, or a copy of it.

    sh scripts/run_train_xla.sh --help
    ENTRY=my_train.py sh scripts/run_train_xla.sh

As it stands, it forecasts a column of a table. To make it your own, put your data into
`build_dataset` and your model into `build_model`, and fit the steps to your batches.
docs/tutorial.md starts you off, and docs/your-trainer.md lists all that you can override.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from networks.lstm import LSTMForecaster
from tasks import TASKS
from tasks.forecast import ForecastData, ForecastDataConfig
from trainer import XLATrainer, named_scheduler, require_at_least
from trainer.config import SchedulerName

Batch = dict[str, torch.Tensor]


@dataclass
class Config(ForecastDataConfig):
    """Each field is a flag, and the string under it is its help."""

    hidden: int = 64
    """The width of the LSTM."""
    layers: int = 1
    """The depth of the LSTM."""
    dropout: float = 0.0
    """Dropout before the last layer."""

    # Other defaults for the library's flags.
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
        require_at_least(self, 1, "hidden layers")
        if self.max_epochs is None and self.max_steps is None:
            self.max_epochs = 8


class MyXLATrainer(ForecastData, XLATrainer):
    config_class = Config

    def build_dataset(self, split: str) -> Any:
        """All the samples of "train", "eval" or "predict": a list, or any torch Dataset."""
        return self.read_windows(split)

    def build_model(self) -> nn.Module:
        """A plain module, built after the datasets."""
        config = self.config
        return LSTMForecaster(
            self.scaler.width, config.hidden, config.layers, config.horizon, config.dropout
        )

    def training_step(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """The batch's mean loss, or a dict with "loss" and more scalars to log."""
        is_known = ~batch["change"].isnan()  # a table may have gaps
        errors = (model(batch["history"]) - batch["change"].nan_to_num()) * is_known
        return (errors.square().sum(1) / is_known.sum(1)).mean()

    def build_scheduler(self, optimizer: Any, total_steps: int | None) -> dict[str, Any]:
        config = self.config
        return {
            "scheduler": named_scheduler(optimizer, total_steps, config),  # or any of torch's
            "interval": "step",  # or "epoch"
            "frequency": 1,
            "monitor": (config.monitor or "eval/loss") if config.scheduler == "plateau" else None,
        }

    def eval_step(self, model: nn.Module, batch: Batch) -> Batch:
        """Values with a row for each sample."""
        prediction = self.forecast(model, batch)
        return {"prediction": prediction, "actual": batch["actual"], "last": batch["last"]}

    def eval_loop(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
        """`self.gather` joins the batches' outputs: each sample once, in order."""
        outputs = self.gather(self.eval_step(model, batch) for batch in batches)
        is_known = ~outputs["actual"].isnan()
        errors = (outputs["prediction"] - outputs["actual"])[is_known].numpy()
        persistence_errors = (outputs["last"][:, None] - outputs["actual"])[is_known].numpy()
        rmse = np.sqrt(np.mean(errors**2))
        return {
            "loss": (rmse / self.scaler.change) ** 2,
            "rmse": rmse,
            "mae": np.mean(np.abs(errors)),
            "persistence_rmse": np.sqrt(np.mean(persistence_errors**2)),
        }


if __name__ == "__main__":
    # --task picks another of the shipped tasks, which uses nothing from this file.
    XLATrainer.main(tasks={**TASKS, "forecast": MyXLATrainer})
