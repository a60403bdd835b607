"""A convolutional network with BatchNorm is moved to new classes, and unfrozen in stages.

    export ENTRY=examples/staged_finetuning.py
    sh scripts/run_train_ddp.sh --pretrain --output_dir runs/base
    sh scripts/run_train_ddp.sh --init_from runs/base

The first run stands in for a download: it learns the digits 0 to 4. The second learns 5 to 9.
"""

from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from trainer import Callback, DDPTrainer, TrainConfig


@dataclass
class Config(TrainConfig):
    pretrain: bool = False
    """Learn the first five digits, with nothing frozen."""
    epochs_per_stage: int = 3
    """After this many epochs, one more block is unfrozen, from the last to the first."""

    max_epochs: int | None = 12
    learning_rate: float = 3e-3
    drop_last: bool = True  # a few samples would give poor statistics


def block(inputs: int, outputs: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class UnfreezeInStages(Callback):
    def on_start(self, trainer: Any) -> None:
        self.on_epoch_end(trainer)

    def on_epoch_end(self, trainer: Any) -> None:
        unfrozen = trainer.progress.epoch // trainer.config.epochs_per_stage
        for depth, part in enumerate(reversed(trainer.model.blocks)):
            # In eval mode, a frozen block's BatchNorm keeps its statistics too.
            part.requires_grad_(depth < unfrozen).train(depth < unfrozen)


class StagedFinetuning(DDPTrainer):
    config_class = Config

    def build_dataset(self, split: str) -> list[tuple[torch.Tensor, int]]:
        images, digits = load_digits(return_X_y=True)
        pixels = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8)
        pairs = zip(pixels, digits.tolist(), strict=True)
        samples = [(x, y % 5) for x, y in pairs if (y < 5) == self.config.pretrain]
        return samples[:600] if split == "train" else samples[600:]

    def build_model(self) -> nn.Module:
        blocks = nn.Sequential(block(1, 16, 1), block(16, 32, 2), block(32, 64, 2))
        return nn.ModuleDict({"blocks": blocks, "head": nn.Linear(64 * 2 * 2, 5)})

    def build_callbacks(self) -> list[Callback]:
        return [*super().build_callbacks(), *([] if self.config.pretrain else [UnfreezeInStages()])]

    def training_step(self, model: Any, batch: Any) -> torch.Tensor:
        images, classes = batch
        return F.cross_entropy(model.head(model.blocks(images).flatten(1)), classes)

    def eval_step(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        images, classes = batch
        return {"accuracy": model.head(model.blocks(images).flatten(1)).argmax(1) == classes}


if __name__ == "__main__":
    StagedFinetuning.main()
