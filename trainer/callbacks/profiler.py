"""--profile_steps: a trace of some steps."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..messages import notice, notify
from . import Callback

if TYPE_CHECKING:
    from ..trainer import Trainer


class Profiler(Callback):
    """Write a torch.profiler trace of steps `first` to `last`, a file for each rank."""

    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = first, last
        self._profile: torch.profiler.profile | None = None

    def on_start(self, trainer: Trainer) -> None:
        if not trainer.step < self.first <= (trainer.training_data.total_steps or self.first):
            notice(f"this launch does not take step {self.first}, so it profiles nothing.")
        self.on_step_end(trainer, False)

    def on_step_end(self, trainer: Trainer, updated: bool) -> None:
        if trainer.step == self.first - 1:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
        elif trainer.step == self.last:
            self.on_end(trainer)

    def on_end(self, trainer: Trainer) -> None:
        if self._profile:
            self._profile.stop()
            path = trainer.output_dir / "profile" / f"rank-{trainer.world.rank}.json"
            path.parent.mkdir(exist_ok=True)
            self._profile.export_chrome_trace(str(path))
            self._profile = None
            notify(f"Profile: {path}")
