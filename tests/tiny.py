"""The smallest task that has results, for tests that launch it many times in this process."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import trainer
from trainer.cli import build_trainer
from trainer.metrics.loggers import LOGGERS


@dataclass
class Config(trainer.TrainConfig):
    alpha: float = 1.0
    """Like LoRA's: it changes what the weights mean, and not their shapes."""
    skip_rows: int | None = trainer.setting(None, describes_file=True)
    global_batch_size: int = 4
    eval_batch_size: int | None = 2
    learning_rate: float = 0.05
    log_every: int = 1


class Tiny(trainer.CPUTrainer):
    """Three steps an epoch. `at(place)` is where a test steps in."""

    config_class = Config

    def at(self, place):
        pass

    def build_dataset(self, split):
        rows = torch.linspace(-1, 1, 12 if split == "train" else 6)[:, None]
        shifted = split == "eval" and self.config.eval_data
        return list(rows[self.config.skip_rows or 0 :] + (1 if shifted else 0))

    def build_model(self):
        self.at("start")
        return nn.Linear(1, 1)

    def losses(self, model, batch):
        return (self.config.alpha * model(batch) - 3 * batch).square()[:, 0]

    def training_step(self, model, batch):
        self.at(f"step {self.step}")
        return self.losses(model, batch).mean()

    def eval_step(self, model, batch):
        self.at(f"eval {self.step}")
        return {"loss": self.losses(model, batch)}

    def export(self, weights, folder):
        self.at("export")
        (folder / "alpha").write_text(str(self.config.alpha))


def launch(method="fit", output_dir="run", when=None, task=Tiny, **settings):
    """`when` maps a place to what happens there."""
    return _call(task(task.config_class(output_dir=output_dir, **settings)), method, when)


def command(line, method="fit", when=None):
    with mock.patch("sys.argv", ["tiny.py", *line.split()]):
        return _call(build_trainer(Tiny, None), method, when)


def _call(made, method, when):
    made.at = lambda place: (when or {}).get(place, lambda: None)()
    # Drawing, flushing and asking git would take most of the time.
    with (
        mock.patch.dict(LOGGERS),
        mock.patch("os.fsync"),
        mock.patch("trainer.run.launches._git_commit", lambda: None),
    ):
        LOGGERS.pop("curves", None)
        return getattr(made, method)()


def fail():
    raise ZeroDivisionError


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def files(folder="run"):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}
