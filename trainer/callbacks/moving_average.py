"""--ema_decay: a moving average of the weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from . import Callback

if TYPE_CHECKING:
    from ..trainer import Trainer


class MovingAverage(Callback):
    """An exponential moving average of the trained weights, sharded as they are."""

    is_in_model = False

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.average: dict[str, torch.Tensor] = {}

    def on_start(self, trainer: Trainer) -> None:
        for name, shard in trainer.parameter_shards.items():
            if shard.parameter.requires_grad and name not in self.average:
                shard.follow_model()
                self.average[name] = shard.weight().clone()

    def before_update(self, trainer: Trainer) -> None:
        # A weight that has been unfrozen gets an average from now on.
        self.on_start(trainer)

    def on_step_end(self, trainer: Trainer, updated: bool) -> None:
        if updated:
            weights = [trainer.parameter_shards[name].weight() for name in self.average]
            torch._foreach_lerp_(list(self.average.values()), weights, 1 - self.decay)

    def on_evaluate(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self._swap(trainer)
        self.is_in_model = True
        averaged = trainer.run_evaluation()
        self.is_in_model = False
        self._swap(trainer)
        metrics.update({k.replace("eval/", "eval/ema/", 1): v for k, v in averaged.items()})

    def _swap(self, trainer: Trainer) -> None:
        """A module at a time, so that no rank holds the whole model."""
        for name, average in self.average.items():
            shard = trainer.parameter_shards[name]
            module, key = shard.owners[0]
            with trainer.whole_weights(module, recurse=False), torch.no_grad():
                weight = getattr(module, key)
                self.average[name] = shard.select(weight).to(average, copy=True)
                weight.copy_(shard.assemble(average))

    def weight_copies(self) -> dict[str, dict[str, torch.Tensor]]:
        return {"ema": self.average}
