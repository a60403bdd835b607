"""A GAN draws 8 x 8 digits: two optimizers, and its samples logged as pictures.

    ENTRY=examples/gan.py sh scripts/run_train_ddp.sh

The pictures go to logged/samples/ in the run's folder. Any trainer can stand in for DDPTrainer.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from trainer import DDPTrainer, TrainConfig

NOISE = 16


@dataclass
class Config(TrainConfig):
    max_epochs: int | None = 160
    global_batch_size: int = 64
    micro_batch_size: int | None = 32  # fixed, so that the noise is the same on any number of ranks
    learning_rate: float = 2e-3
    eval_batch_size: int | None = 300
    eval_every_epochs: float | None = 40
    save_every_epochs: int | None = 40
    log_every: int = 500


def perceptron(inputs: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def draw(model: Any, like: torch.Tensor) -> torch.Tensor:
    return model.generator(torch.randn(len(like), NOISE, device=like.device)).sigmoid()


def judge(model: Any, images: torch.Tensor) -> torch.Tensor:
    return model.critic(4 * (images - 0.3))  # centred, which it learns from much faster


class Gan(DDPTrainer):
    config_class = Config

    def build_dataset(self, split: str) -> list[torch.Tensor]:
        images = list(torch.tensor(load_digits().data / 16, dtype=torch.float32))
        return images[:1500] if split == "train" else images[1500:]

    def build_model(self) -> nn.Module:
        return nn.ModuleDict({"generator": perceptron(NOISE, 64), "critic": perceptron(64, 1)})

    def build_optimizer(self, model: Any) -> dict[str, torch.optim.Optimizer]:
        return {
            name: torch.optim.Adam(part.parameters(), self.config.learning_rate, (0.5, 0.999))
            for name, part in model.items()
        }

    def train_batch(self, step: Any) -> None:
        step.backward(self.critic_loss, optimizer="critic")
        step.update("critic")
        step.backward(self.generator_loss, optimizer="generator")
        step.update("generator")

    def critic_loss(self, model: Any, real: torch.Tensor) -> torch.Tensor:
        fake = draw(model, real).detach()
        return (F.softplus(-judge(model, real)) + F.softplus(judge(model, fake))).mean()

    def generator_loss(self, model: Any, real: torch.Tensor) -> torch.Tensor:
        return F.softplus(-judge(model, draw(model, real))).mean()

    def eval_loop(self, model: Any, batches: Iterable[torch.Tensor]) -> dict[str, Any]:
        images = self.gather({"real": real, "fake": draw(model, real)} for real in batches)
        self.log_image("samples", images["fake"][:64].view(-1, 1, 8, 8))
        # From each real digit to the nearest drawn one, so a generator that repeats itself loses.
        return {"distance": torch.cdist(images["real"], images["fake"]).min(1).values.mean()}


if __name__ == "__main__":
    Gan.main()
