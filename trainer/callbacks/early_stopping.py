"""--early_stopping_patience: finish when a metric no longer improves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..config.directions import direction_of
from ..messages import notify
from ..progress import is_better
from . import Callback

if TYPE_CHECKING:
    from ..trainer import Trainer


class EarlyStopping(Callback):
    """Finish when `patience` values of the monitor in a row bring no new best."""

    def __init__(self, monitor: str, patience: int, mode: str | None = None) -> None:
        self.monitor, self.patience = monitor, patience
        self.mode = mode or direction_of(monitor, "EarlyStopping's mode")
        self.best: float | None = None
        self.waited = 0

    def on_start(self, trainer: Trainer) -> None:
        self._finish_if_out_of_patience(trainer)

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if self.monitor in metrics:
            self.waited += 1
            if is_better(metrics[self.monitor], self.best, self.mode):
                self.best, self.waited = metrics[self.monitor], 0
            self._finish_if_out_of_patience(trainer)

    def _finish_if_out_of_patience(self, trainer: Trainer) -> None:
        if self.waited >= self.patience:
            notify(f"Stopping early: no better {self.monitor} in the last {self.waited} values.")
            trainer.is_finishing = True

    def state_dict(self) -> dict[str, Any]:
        return {"watching": [self.monitor, self.mode], "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["watching"] == [self.monitor, self.mode]:
            self.best, self.waited = state["best"], state["waited"]
