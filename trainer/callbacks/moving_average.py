"""--ema_decay: a moving average of the weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from . import Callback

if TYPE_CHECKING:
    from ..trainer import Trainer


class MovingAverage(Callback):
    """An exponential moving average of the trained weights, sharded as they are."""

    is_being_evaluated = False
    updates = 0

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
        if not updated:
            return
        decay = self.decay
        if trainer.config.ema_warmup:
            # The average then spans about the last tenth of the updates so far.
            decay = min(decay, (1 + self.updates) / (10 + self.updates))
        self.updates += 1
        weights = [trainer.parameter_shards[name].weight() for name in self.average]
        torch._foreach_lerp_(list(self.average.values()), weights, 1 - decay)

    def on_evaluate(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        with self.in_model(trainer):
            self.is_being_evaluated = True
            averaged = trainer.run_evaluation()
            self.is_being_evaluated = False
        metrics.update({k.replace("eval/", "eval/ema/", 1): v for k, v in averaged.items()})

    @contextmanager
    def in_model(self, trainer: Trainer) -> Iterator[None]:
        """Inside, the model has the averaged weights. Every rank must enter it."""
        self._swap(trainer)
        yield
        self._swap(trainer)  # Not after an error, when the other ranks may be anywhere.

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state.get("updates", 0)  # A subclass's state may lack it.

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
