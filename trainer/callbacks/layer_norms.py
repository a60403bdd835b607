"""--log_layer_norms: each parameter's norms."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from . import Callback

if TYPE_CHECKING:
    from ..trainer import Trainer


class LayerNorms(Callback):
    """Log each parameter's weight norm, and its gradient norm before clipping."""

    def on_start(self, trainer: Trainer) -> None:
        self._squares: dict[str, float] = {}
        self._step = 0

    def before_update(self, trainer: Trainer) -> None:
        is_last = trainer.training_data.is_complete(trainer.step, trainer.progress.epoch)
        is_logged = trainer.step % trainer.config.log_every == 0 or is_last or trainer.is_finishing
        # A step may have several updates, whose norms are logged together.
        if self._step != trainer.step:
            self._squares, self._step = {}, trainer.step
        scale = trainer.loss_scaler.scale if trainer.config.half_weights else 1.0
        if not is_logged:
            return
        for name, shard in trainer.parameter_shards.items():
            if shard.is_primary and (gradient := shard.gradient()) is not None:
                norm = gradient.to_dense().abs().float().norm().item()
                self._squares[name] = (norm / scale) ** 2

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if "train/grad_norm" not in metrics:
            return
        shards = {k: s for k, s in trainer.parameter_shards.items() if s.parameter.requires_grad}
        gradients = trainer.world.sum([self._squares.get(name, 0.0) for name in shards])
        weights = trainer.world.sum(
            [s.is_primary * s.weight().norm().item() ** 2 for s in shards.values()]
        )
        for name, gradient, weight in zip(shards, gradients, weights, strict=True):
            metrics[f"weight_norm/{name}"] = weight**0.5
            if 0 < sum(gradients) < math.inf:
                metrics[f"grad_norm/{name}"] = gradient**0.5
