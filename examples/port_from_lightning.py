"""A sparse autoencoder, ported from a LightningModule. docs/porting.md has both.

    ENTRY=examples/port_from_lightning.py sh scripts/run_train_ddp.sh

The original ramps up a penalty with `global_step`, and normalises its decoder in a hook.
"""

from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from trainer import Callback, TrainConfig, Trainer


def load_split(split: str) -> list[torch.Tensor]:
    pictures = list(torch.tensor(load_digits().data, dtype=torch.float32) / 16)
    return pictures[:1500] if split == "train" else pictures[1500:]


class Autoencoder(nn.Module):
    """The LightningModule's layers and its forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, pictures: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        code = F.relu(self.encoder(pictures))
        return self.decoder(code), code


class NormaliseDecoder(Callback):
    def on_step_end(self, trainer: Trainer, updated: bool) -> None:  # on_train_batch_end
        weight = trainer.model.decoder.weight.data
        weight.copy_(F.normalize(weight, dim=0))


@dataclass
class Config(TrainConfig):
    max_epochs: int | None = 3
    global_batch_size: int = 50


class SparseAutoencoder(Trainer):
    config_class = Config

    def build_dataset(self, split: str) -> Any:  # train_dataloader, val_dataloader
        return load_split(split)

    def build_model(self) -> nn.Module:
        return Autoencoder()

    def training_step(self, model: nn.Module, batch: torch.Tensor) -> dict[str, torch.Tensor]:
        restored, code = model(batch)
        error = F.mse_loss(restored, batch)
        ramp = min(1, (self.step - 1) / 50)  # global_step counts from 0, and step from 1.
        return {"loss": error + 0.1 * ramp * code.mean(), "error": error}  # self.log

    def build_optimizer(self, model: nn.Module) -> Any:  # configure_optimizers
        return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)

    def build_scheduler(self, optimizer: Any, total_steps: int | None) -> dict[str, Any]:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
        return {"scheduler": scheduler, "interval": "epoch"}  # Lightning's default interval

    def build_callbacks(self) -> list[Callback]:
        return [*super().build_callbacks(), NormaliseDecoder()]

    def eval_step(self, model: nn.Module, batch: torch.Tensor) -> Any:  # validation_step
        return {"loss": (model(batch)[0] - batch).square().mean(1)}


if __name__ == "__main__":
    SparseAutoencoder.main()
