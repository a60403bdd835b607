"""Distillation: a small student learns from the soft predictions of a frozen teacher.

    export ENTRY=examples/distillation.py
    sh scripts/run_train_ddp.sh --output_dir runs/teacher
    sh scripts/run_train_ddp.sh --teacher runs/teacher/model.safetensors

The teacher is a part of the model, so that the trainer moves it to the device and shards it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from trainer import TrainConfig, Trainer

Batch = list[torch.Tensor]


@dataclass
class Config(TrainConfig):
    teacher: str | None = None
    """The teacher's weights. Without them, the run trains a teacher."""
    temperature: float = 2.0
    """A higher one passes on more of what the teacher thinks of the wrong classes."""

    max_epochs: int | None = 10
    learning_rate: float = 1e-2


def network(width: int, dropout: float) -> nn.Module:
    return nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, 10))


class Distillation(Trainer):
    config_class = Config

    def build_dataset(self, split: str) -> Any:
        pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
        samples = list(zip(pixels.float() / 16, digits, strict=True))
        return samples[:1500] if split == "train" else samples[1500:]

    def build_model(self) -> nn.Module:
        teacher = network(256, dropout=0.2)
        if not self.config.teacher:
            return teacher
        teacher.load_state_dict(load_file(self.config.teacher))
        teacher.requires_grad_(False).eval()  # The trainer leaves a frozen part in eval mode.
        return nn.ModuleDict({"teacher": teacher, "student": network(16, dropout=0)})

    def base_parameters(self, model: nn.Module) -> Iterable[str]:
        """`build_model` loads these, so checkpoints can leave them out."""
        return [name for name, _ in model.named_parameters() if name.startswith("teacher.")]

    def training_step(self, model: Any, batch: Batch) -> torch.Tensor:
        pixels, digits = batch
        if not self.config.teacher:
            return F.cross_entropy(model(pixels), digits)
        temperature = self.config.temperature
        student, teacher = (
            F.log_softmax(part(pixels) / temperature, 1) for part in (model.student, model.teacher)
        )
        return temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)

    def eval_step(self, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        pixels, digits = batch
        learner = model.student if self.config.teacher else model
        return {"accuracy": (learner(pixels).argmax(1) == digits).float()}

    def export(self, weights: Path, folder: Path) -> None:
        if self.config.teacher:
            student = {name.removeprefix("student."): w for name, w in load_file(weights).items()}
            save_file(student, folder / "student.safetensors")


if __name__ == "__main__":
    Distillation.main()
