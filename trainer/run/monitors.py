"""A metric's name can be checked only when the first of its kind has been computed."""

from ..messages import warn
from ..old_run import Run
from .folder import LateSettingError


def check_monitors(run: Run, metrics: dict[str, float]) -> None:
    if run.eval_sets and not any(name.startswith("eval/") for name in metrics):
        return
    if fault := _fault(run.config.monitor, run.progress.metrics):
        raise LateSettingError(fault)
    for schedule in run.schedules.values():
        if fault := _fault(schedule.monitor, run.progress.metrics):
            if schedule.is_strict:
                raise LateSettingError(fault)
            if not schedule.has_warned:
                warn(f"{fault} Until it is, its scheduler is not stepped.")
                schedule.has_warned = True
    run.run_folder.keeps_old_run &= "train/loss" not in run.progress.metrics


def _fault(monitor: str | None, known: dict[str, float]) -> str | None:
    if monitor is None or monitor in known:
        return None
    if monitor.startswith("train/") and "train/loss" not in known:
        return None
    return f"The monitor {monitor} is not logged. Choose from: {', '.join(known)}."
