"""Optuna searches for a learning rate and a width, and prunes the trials that fall behind.

    pip install optuna
    python -m examples.search --trials 20

Each trial is a run of its own, in this process.
"""

import argparse
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from trainer import Callback, CPUTrainer, TrainConfig


@dataclass
class Config(TrainConfig):
    width: int = 64
    """Of the hidden layer."""


class Prune(Callback):
    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial

    def on_evaluate(self, trainer: Any, metrics: dict[str, float]) -> None:
        self.trial.report(metrics["eval/accuracy"], trainer.epoch)
        if self.trial.should_prune():
            raise optuna.TrialPruned


class Digits(CPUTrainer):
    config_class = Config
    trial: optuna.Trial

    def build_dataset(self, split: str) -> list[tuple[torch.Tensor, int]]:
        images, digits = load_digits(return_X_y=True)
        samples = list(zip(torch.tensor(images / 16).float(), digits.tolist(), strict=True))
        return samples[:1500] if split == "train" else samples[1500:]

    def build_model(self) -> nn.Module:
        width = self.config.width
        return nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 10))

    def build_callbacks(self) -> list[Callback]:
        return [*super().build_callbacks(), Prune(self.trial)]

    def training_step(self, model: Any, batch: Any) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    def eval_step(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        return {"accuracy": model(batch[0]).argmax(1) == batch[1]}


def objective(folder: str, epochs: int, trial: optuna.Trial) -> float:
    config = Config(
        learning_rate=trial.suggest_float("learning_rate", 1e-4, 1, log=True),
        width=trial.suggest_int("width", 8, 256, log=True),
        output_dir=f"{folder}/trial-{trial.number}",
        max_epochs=epochs,
        monitor="eval/accuracy",
        quiet=True,
    )
    trainer = Digits(config)
    trainer.trial = trial
    return trainer.fit()["best/value"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    Path("runs").mkdir(exist_ok=True)
    folder = tempfile.mkdtemp(prefix="search-", dir="runs")
    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(3)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(partial(objective, folder, options.epochs), options.trials)
    pruned = len(study.get_trials(states=[optuna.trial.TrialState.PRUNED]))
    print(f"Best accuracy {study.best_value:.3f}, with {study.best_params}. {pruned} were pruned.")
    print(f"Its run is in {folder}/trial-{study.best_trial.number}")
