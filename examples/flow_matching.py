"""Flow matching: a network learns to carry noise to pictures of digits along straight paths.

    ENTRY=examples/flow_matching.py sh scripts/run_train_ddp.sh

Each evaluation draws a grid of digits, with the weights and with their moving average.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn

from trainer import TrainConfig, Trainer

Batch = list[torch.Tensor]


@dataclass
class Config(TrainConfig):
    sampling_steps: int = 20
    """How many Euler steps lead from noise to a picture."""

    max_epochs: int | None = 200
    eval_every_epochs: float | None = 50
    global_batch_size: int = 128
    micro_batch_size: int | None = (
        64  # Fixed, so that the noise is the same on any number of ranks.
    )
    learning_rate: float = 2e-3
    ema_decay: float | None = 0.995


class Velocity(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.of_digit, self.of_point = nn.Embedding(10, width), nn.Linear(64 + 1, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU()) for _ in range(3)
        )
        self.head = nn.Linear(width, 64)

    def forward(self, points: torch.Tensor, time: torch.Tensor, digits: torch.Tensor) -> Any:
        hidden = self.of_point(torch.cat([points, time], 1)) + self.of_digit(digits)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


class FlowMatching(Trainer):
    config_class = Config

    def build_dataset(self, split: str) -> Any:
        pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
        samples = list(zip(pixels.float() / 8 - 1, digits, strict=True))
        return samples[:1536] if split == "train" else samples[1536:]

    def build_model(self) -> nn.Module:
        return Velocity()

    def training_step(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return self.eval_step(model, batch)["loss"].mean()

    def eval_step(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        """The trainer seeds each batch, so every evaluation scores the same noise."""
        pictures, digits = batch
        noise, time = torch.randn_like(pictures), torch.rand_like(pictures[:, :1])
        velocity = model(torch.lerp(noise, pictures, time), time, digits)
        return {"loss": (velocity - (pictures - noise)).square().mean(1)}

    def eval_loop(self, model: nn.Module, batches: Iterable[Batch]) -> Mapping[str, float]:
        metrics = super().eval_loop(model, batches)
        # Every rank draws, as a sharded model needs them all. Only rank 0's picture is logged.
        self.log_image("samples", self.draw(model))
        return metrics

    def draw(self, model: nn.Module) -> torch.Tensor:
        digits = torch.arange(100, device=self.device) % 10
        points = torch.randn(100, 64, device=self.device)
        steps = self.config.sampling_steps
        for step in range(steps):
            time = torch.full_like(points[:, :1], step / steps)
            points = points + model(points, time, digits) / steps
        return (points.view(-1, 1, 8, 8).clamp(-1, 1) + 1) / 2


if __name__ == "__main__":
    FlowMatching.main()
