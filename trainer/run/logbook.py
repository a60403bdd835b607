"""Where a row of metrics goes: to the callbacks, the loggers, the schedulers and the monitor."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..callbacks import Hooks
from ..config import TrainConfig, better_direction
from ..messages import warn
from ..metrics.reporter import Reporter
from ..metrics.window import MetricWindow
from ..optim.masters import AllMasters
from ..optim.schedulers import Schedule
from ..progress import Position, Progress
from .folder import LateSettingError


@dataclass(kw_only=True)
class Logbook:
    config: TrainConfig
    position: Position
    progress: Progress
    hooks: Hooks
    window: MetricWindow
    reporter: Reporter
    masters: AllMasters
    schedules: Mapping[str, Schedule]
    has_eval_sets: bool

    def log_training_metrics(self) -> None:
        row = self.window.flush(self.masters.rates(), self.progress.skipped_steps)
        if row:
            for schedule in self.schedules.values():
                row |= schedule.named_rate()
        self.log(row)

    def log(self, metrics: dict[str, float]) -> None:
        if not metrics:
            return
        self.hooks.call("on_log", metrics)
        self.reporter.log(self.position.step, self.position.epoch, metrics)
        self.progress.metrics.update(metrics)
        for schedule in self.schedules.values():
            schedule.observe(metrics)
        monitor = self.config.monitor
        if monitor in metrics and self.position.step > 0:
            self.progress.consider_best(metrics[monitor], better_direction(self.config))

        # A monitor's name can be checked only once the first metrics of its kind are known.
        is_evaluation = any(name.startswith("eval/") for name in metrics)
        if is_evaluation or not self.has_eval_sets:
            self._check_monitors()

    def _check_monitors(self) -> None:
        known = self.progress.metrics
        if fault := _fault(self.config.monitor, known):
            raise LateSettingError(fault)
        for schedule in self.schedules.values():
            if fault := _fault(schedule.monitor, known):
                if schedule.is_strict:
                    raise LateSettingError(fault)
                if not schedule.has_warned:
                    warn(f"{fault} Until it is, its scheduler is not stepped.")
                    schedule.has_warned = True


def _fault(monitor: str | None, known: dict[str, float]) -> str | None:
    if monitor is None or monitor in known:
        return None
    if monitor.startswith("train/") and "train/loss" not in known:
        return None
    return f"The monitor {monitor} is not logged. Choose from: {', '.join(known)}."
