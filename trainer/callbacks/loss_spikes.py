"""--skip_loss_spikes: skip a step whose loss stands out."""

from __future__ import annotations

import math
import statistics
from typing import TYPE_CHECKING, Any

from . import Callback

if TYPE_CHECKING:
    from ..trainer import Trainer


class SkipLossSpikes(Callback):
    """Drop a step whose loss is `deviations` standard deviations above the recent mean."""

    HISTORY, LEAST_HISTORY = 100, 10

    def __init__(self, deviations: float) -> None:
        self.deviations = deviations
        self.losses: list[float] = []
        self._histories = {"": self.losses}
        """For each optimizer, by its name."""
        self._latest: dict[str, float] = {}

    def before_update(self, trainer: Trainer) -> str | None:
        name = trainer.updating_optimizer
        loss, losses = trainer.metric_window.step_loss(name), self._histories.setdefault(name, [])
        if len(losses) >= self.LEAST_HISTORY:
            mean, spread = statistics.fmean(losses), statistics.pstdev(losses)
            if loss > mean + self.deviations * max(spread, 1e-3 * abs(mean)):
                return f"its loss of {loss:.4g} is a spike over the recent {mean:.4g}"
        self._latest[name] = loss
        return None

    def on_step_end(self, trainer: Trainer, updated: bool) -> None:
        for name, loss in self._latest.items():
            if updated and math.isfinite(loss):
                self._histories[name][:] = [*self._histories[name][1 - self.HISTORY :], loss]
        self._latest = {}

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses, "named": {k: v for k, v in self._histories.items() if k}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = state["losses"]
        self._histories = {"": self.losses, **state["named"]}
