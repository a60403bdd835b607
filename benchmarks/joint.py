"""`backward_joint` holds one micro-batch's activations, whatever the global batch."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from trainer import CPUTrainer, TrainConfig

from .processes import on_ranks, peak_memory_mb
from .report import Table

MICRO_BATCH, BATCHES = 32, (64, 640)


def _encoder() -> nn.Module:
    layers = (nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GELU()) for _ in range(6))
    return nn.Sequential(nn.Conv2d(1, 32, 1), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _loss(model: nn.Module, points: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(points[0::2] @ points[1::2].T, torch.arange(len(points) // 2))


class _Joint(CPUTrainer):
    def build_dataset(self, split: str) -> Any:
        return torch.randn(self.config.global_batch_size, 1, 48, 48) if split == "train" else None

    def build_model(self) -> nn.Module:
        return _encoder()

    def train_batch(self, step: Any) -> None:
        peak_memory_mb()
        before = peak_memory_mb()
        step.backward_joint(lambda model, batch: model(batch), _loss)
        step.update()
        self.megabytes = peak_memory_mb() - before


def _joint(batch: int) -> float:
    job = _Joint(TrainConfig(global_batch_size=batch, micro_batch_size=MICRO_BATCH))
    job.fit()
    return job.megabytes


def _plain(batch: int) -> float:
    model, images = _encoder(), torch.randn(batch, 1, 48, 48)
    peak_memory_mb()
    before = peak_memory_mb()
    _loss(model, model(images)).backward()
    return peak_memory_mb() - before


def measure(data: Path, rounds: int) -> list[Table]:
    rows = [
        [name, *(f"{on_ranks(1, 1, function, batch)[0]:.0f}" for batch in BATCHES)]
        for name, function in (("A plain loop", _plain), ("backward_joint", _joint))
    ]
    header = ["", *(f"{batch} samples" for batch in BATCHES)]
    return [{"title": "Peak MB of a step with a whole-batch loss", "rows": [header, *rows]}]
