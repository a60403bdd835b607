"""A student learns digits from 200 labels, and from a teacher that is its own moving average.

    ENTRY=examples/mean_teacher.py sh scripts/run_train_fsdp.sh

The method is Tarvainen and Valpola's (2017). Any other trainer can stand in for FSDPTrainer.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from trainer import Callback, FSDPTrainer, TrainConfig

LABELLED, TRAINED = 200, 1500


@dataclass
class Config(TrainConfig):
    teacher_decay: float = 0.98
    """How much of itself the teacher keeps in each step."""
    noise: float = 0.3
    """The spread of the noise on the student's pixels."""

    max_epochs: int | None = 20
    global_batch_size: int = 100
    micro_batch_size: int | None = 50  # fixed, so that the noise is the same on any number of ranks
    learning_rate: float = 3e-3


class FollowStudent(Callback):
    def on_step_end(self, trainer: Any, updated: bool) -> None:
        teacher, student = trainer.model["teacher"], trainer.model["student"]
        if updated:
            with trainer.whole_weights(teacher, student), torch.no_grad():
                for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                    slow.lerp_(fast, 1 - trainer.config.teacher_decay)


class MeanTeacher(FSDPTrainer):
    config_class = Config

    def build_dataset(self, split: str) -> list[dict[str, Any]]:
        images, digits = load_digits(return_X_y=True)
        digits[LABELLED:TRAINED] = -1
        pixels = torch.tensor(images / 16, dtype=torch.float32)
        samples = [{"image": x, "digit": y} for x, y in zip(pixels, digits, strict=True)]
        return samples[:TRAINED] if split == "train" else samples[TRAINED:]

    def build_model(self) -> nn.Module:
        student = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
        teacher = copy.deepcopy(student).requires_grad_(False)
        return nn.ModuleDict({"student": student, "teacher": teacher})

    def build_callbacks(self) -> list[Callback]:
        return [*super().build_callbacks(), FollowStudent()]

    def training_step(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        images = batch["image"]
        logits = model["student"](images + self.config.noise * torch.randn_like(images))
        # Both are means over all the samples, labelled or not, so no `loss_weight` is needed.
        labelled = F.cross_entropy(logits, batch["digit"], ignore_index=-1, reduction="none").mean()
        agreement = F.mse_loss(logits.softmax(1), model["teacher"](images).softmax(1))
        return {"loss": labelled + agreement, "agreement": agreement}

    def eval_step(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        return {
            f"{name}_accuracy": (network(batch["image"]).argmax(1) == batch["digit"]).float()
            for name, network in model.items()
        }


if __name__ == "__main__":
    MeanTeacher.main()
