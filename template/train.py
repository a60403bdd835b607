"""Your trainer. It starts as a small network that reads handwritten digits.

    sh scripts/run_train_ddp.sh --output_dir runs/first

Replace the data and the model with your own. The launch script picks the backend.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn

from trainer import TrainConfig, Trainer, named_scheduler
from trainer.config import SchedulerName

Batch = dict[str, torch.Tensor]


@dataclass
class Config(TrainConfig):
    """Each field is a flag, and the string under it is its help."""

    hidden: int = 64
    """The width of the hidden layer."""

    # Other defaults for the library's flags.
    max_epochs: int | None = 5
    learning_rate: float = 1e-2
    scheduler: SchedulerName = "cosine"


class MyTrainer(Trainer):
    config_class = Config

    def build_dataset(self, split: str) -> Any:
        """All the samples of "train", "eval" or "predict": a list, or any torch Dataset."""
        pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
        samples = [{"x": x.float() / 16, "y": y} for x, y in zip(pixels, labels, strict=True)]
        return samples[:1500] if split == "train" else samples[1500:]

    def build_model(self) -> nn.Module:
        """A plain module. The trainer moves it to the device, and wraps or shards it."""
        hidden = self.config.hidden
        return nn.Sequential(nn.Linear(64, hidden), nn.GELU(), nn.Linear(hidden, 10))

    def training_step(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """The batch's mean loss, or a dict with "loss" and more scalars to log."""
        return nn.functional.cross_entropy(model(batch["x"]), batch["y"])

    def build_scheduler(self, optimizer: Any, total_steps: int | None) -> dict[str, Any]:
        config = self.config
        return {
            "scheduler": named_scheduler(optimizer, total_steps, config),  # or any of torch's
            "interval": "step",  # or "epoch"
            "frequency": 1,
            "monitor": (config.monitor or "eval/loss") if config.scheduler == "plateau" else None,
        }

    def eval_step(self, model: nn.Module, batch: Batch) -> Batch:
        """Values with a row for each sample. In a prediction, they are the table's columns."""
        logits = model(batch["x"])
        loss = nn.functional.cross_entropy(logits, batch["y"], reduction="none")
        return {"prediction": logits.argmax(1), "label": batch["y"], "loss": loss}

    def eval_loop(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
        """Runs on every rank. `self.gather` gives back all ranks' samples, each once, in order."""
        outputs = self.gather(self.eval_step(model, batch) for batch in batches)
        is_right = outputs["prediction"] == outputs["label"]
        return {"loss": outputs["loss"].mean(), "accuracy": is_right.float().mean()}


if __name__ == "__main__":
    MyTrainer.main()
