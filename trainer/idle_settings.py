"""Say so when a setting can have no effect in this run."""

from .config import TrainConfig
from .errors import notify


def report_idle_settings(config: TrainConfig, evaluates: bool, total_steps: int | None) -> None:
    if not evaluates and (config.eval_every or config.eval_at_start):
        notify('Notice: nothing will be evaluated, as build_dataset("eval") returned None.')
