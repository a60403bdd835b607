"""Histograms of each parameter's values and gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..metrics.media import histogram_of
from . import Callback

if TYPE_CHECKING:
    from ..trainer import Trainer


class Histograms(Callback):
    """Every so many steps: the trained weights, and the whole batch's gradients before clipping."""

    def __init__(self, every: int) -> None:
        self.every = every
        self._found: dict[str, Any] = {}

    def before_update(self, trainer: Trainer) -> None:
        if trainer.step % self.every:
            return
        scale = trainer.loss_scaler.scale if trainer.config.half_weights else 1.0
        for name, shard in trainer.parameter_shards.items():
            if not shard.parameter.requires_grad:
                continue
            module, key = shard.owners[0]
            # One module is gathered at a time, so that no rank holds the whole model.
            with trainer.whole_weights(module, recurse=False):
                weight = module._parameters.get(key)
                if weight is None:  # Pruning has renamed it.
                    weight = shard.parameter
                if trainer.world.is_main:
                    # With several optimizers, the step's first update sees them as they began.
                    self._found.setdefault(f"weights/{name}", histogram_of(weight))
                    if weight.grad is not None:
                        self._found[f"gradients/{name}"] = histogram_of(weight.grad / scale)

    def on_step_end(self, trainer: Trainer, updated: bool) -> None:
        found, self._found = self._found, {}
        if found:
            trainer.log_histograms("histograms", found)
