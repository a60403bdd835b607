"""The decoder on random tokens, for the benchmarks that need a model of a given size."""

from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
from torch.nn import functional as F

import trainer
from networks.decoder import Decoder

BACKENDS: dict[str, tuple[str, dict[str, Any]]] = {
    "one process": ("CPUTrainer", {}),
    "DDP": ("DDPTrainer", {}),
    "FSDP": ("FSDPTrainer", {}),
    **{f"ZeRO-{stage}": ("DeepSpeedTrainer", {"zero_stage": stage}) for stage in range(4)},
}
LARGE = {"vocabulary": 4096, "context": 128, "width": 768, "layers": 12, "heads": 12}
"""About 100M parameters."""


def random_tokens(samples: int, shape: dict[str, Any]) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(shape["vocabulary"], (samples, shape["context"] + 1), generator=generator)


def next_token_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def decoder_job(
    backend: str,
    shape: dict[str, Any],
    samples: int,
    callbacks: list[trainer.Callback],
    eval_samples: int = 0,
    library: ModuleType = trainer,
    **settings: Any,
) -> trainer.Trainer:
    class_name, own = BACKENDS[backend]

    class Job(getattr(library, class_name)):  # type: ignore[misc]
        def build_model(self) -> Decoder:
            with nullcontext() if self.needs_initial_weights else library.empty_parameters():
                return Decoder(**shape)

        def build_dataset(self, split: str) -> Any:
            count = samples if split == "train" else eval_samples
            return random_tokens(count, shape) if count else None

        def build_callbacks(self) -> list[trainer.Callback]:
            return [*super().build_callbacks(), *callbacks]

        def training_step(self, model: Any, batch: torch.Tensor) -> torch.Tensor:
            return next_token_loss(model, batch)

        def eval_step(self, model: Any, batch: torch.Tensor) -> dict[str, torch.Tensor]:
            logits = model(batch[:, :-1]).transpose(1, 2)
            return {"loss": F.cross_entropy(logits, batch[:, 1:], reduction="none").mean(1)}

    return Job(library.TrainConfig(**{"max_grad_norm": 1.0, **own, **settings}))
