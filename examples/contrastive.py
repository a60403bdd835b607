"""Features are learnt without labels, from a loss over the whole batch, and then probed.

    ENTRY=examples/contrastive.py sh scripts/run_train_fsdp.sh

The method is SimCLR (Chen et al. 2020). Any other trainer can stand in for FSDPTrainer.
"""

from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale
from torch import nn
from torch.nn import functional as F

from trainer import FSDPTrainer, TrainConfig

PROBE_LABELS = 50


@dataclass
class Config(TrainConfig):
    temperature: float = 0.5
    """Similarities are divided by this."""

    max_epochs: int | None = 60
    global_batch_size: int = 250  # each image is told from all these
    micro_batch_size: int | None = 125  # at the memory of these
    learning_rate: float = 3e-3
    eval_at_start: bool = True
    eval_every_epochs: float | None = 20
    save_every_epochs: int | None = 20


def augment(images: torch.Tensor) -> torch.Tensor:
    """A slight turn, stretch and shift, and some noise."""
    jitter = 0.1 * torch.randn(len(images), 2, 3, device=images.device)
    grid = F.affine_grid(torch.eye(2, 3).to(images) + jitter, list(images.shape), False)
    return F.grid_sample(images, grid, align_corners=False) + 0.1 * torch.randn_like(images)


class Contrastive(FSDPTrainer):
    config_class = Config

    def build_dataset(self, split: str) -> list[dict[str, Any]]:
        images, digits = load_digits(return_X_y=True)
        pixels = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8)
        samples = [{"image": x, "digit": y} for x, y in zip(pixels, digits, strict=True)]
        return samples[:1250] if split == "train" else samples[1250:]

    def build_model(self) -> nn.Module:
        hidden = [nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU()]
        encoder = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, 64))
        return nn.ModuleDict(
            {"encoder": encoder, "head": nn.Sequential(nn.GELU(), nn.Linear(64, 32))}
        )

    def train_batch(self, step: Any) -> None:
        step.backward_joint(self.encode, self.contrastive_loss)
        step.update()

    def encode(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        return {view: model.head(model.encoder(augment(batch["image"]))) for view in ("a", "b")}

    def contrastive_loss(self, model: Any, views: dict[str, torch.Tensor]) -> torch.Tensor:
        """Each view must pick out its image's other view, among those of the global batch."""
        points = F.normalize(torch.cat([views["a"], views["b"]]))
        similarity = (points @ points.T / self.config.temperature).fill_diagonal_(-torch.inf)
        partners = torch.arange(len(points), device=points.device).roll(len(points) // 2)
        return F.cross_entropy(similarity, partners)

    def eval_step(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        return {"features": model.encoder(batch["image"]), "digit": batch["digit"]}

    def compute_metrics(self, outputs: dict[str, Any]) -> dict[str, float]:
        """A linear probe learns from a few of the held-out images, and is scored on the rest."""
        features, digits = scale(outputs["features"].double()), outputs["digit"]
        probe = LogisticRegression().fit(features[:PROBE_LABELS], digits[:PROBE_LABELS])
        return {"probe_accuracy": probe.score(features[PROBE_LABELS:], digits[PROBE_LABELS:])}


if __name__ == "__main__":
    Contrastive.main()
