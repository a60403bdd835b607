"""Warn of a flag that is set, and that the method which would apply it has left out.

What was built cannot prove that alone: a rate of 0.004 may be the flag's, scaled. So a flag counts
as unused only if it does not show in what was built, and the task's own code never names it.
"""

from collections.abc import Collection, Iterable

from torch.optim import Optimizer

from ..config import TrainConfig, field_default
from ..data.samplers import TokenBudgetSampler
from ..messages import warn
from ..optim.schedulers import OneCurve, WarmedPlateau
from ..task import Task, overrides
from .users_code import names_in_users_code

_APPLIED_BY = {
    "build_sampler": {"build_sampler", "sampler_from_flags"},
    "build_optimizer": {"build_optimizer", "optimizer_from_flags"},
    "build_scheduler": {"build_scheduler", "scheduler_from_flags", "named_scheduler"},
}
"""For each method, the library's functions to which an override can leave the flags."""


def report_unused_flags(
    config: TrainConfig,
    task: Task,
    optimizers: Collection[Optimizer],
    schedulers: Collection[object],
    sampler: object,
) -> None:
    """For training. A stream's `sampler` is None."""
    missing = {
        "build_dataset": ["train_data", "eval_data"],
        "build_sampler": _missing_from_sampler(sampler),
        "build_optimizer": _missing_from_optimizers(config, optimizers),
        "build_scheduler": _missing_from_schedulers(schedulers),
    }
    for method, flags in missing.items():
        if overrides(task, method):
            _report(config, task, method, flags)


def report_unused_data_flag(config: TrainConfig, task: Task, split: str) -> None:
    """For an evaluation or a prediction whose dataset came from `build_dataset(split)`."""
    _report(config, task, "build_dataset", [f"{split}_data"])


def _report(config: TrainConfig, task: Task, method: str, flags: Iterable[str]) -> None:
    fields = config.__dataclass_fields__
    flags = [flag for flag in flags if getattr(config, flag) != field_default(fields[flag])]
    if not flags:
        return
    names = names_in_users_code(task, type(config))
    if names & _APPLIED_BY.get(method, set()):
        return
    # A program may put a flag's name together, as in getattr(config, f"{split}_data").
    if method == "build_dataset" and names & {"_data", "{}_data", "%s_data"}:
        return
    for flag in flags:
        if flag not in names:
            warn(f"--{flag} is set, but {method} does not use it.")


def _missing_from_sampler(sampler: object) -> list[str]:
    if sampler is None:
        return []
    flags = ["sampler"]
    if not isinstance(sampler, TokenBudgetSampler):
        flags.append("global_batch_tokens")
    if not getattr(sampler, "drop_last", False):
        flags.append("drop_last")
    return flags


def _missing_from_optimizers(config: TrainConfig, optimizers: Collection[Optimizer]) -> list[str]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def is_in_a_group(key: str, value: object) -> bool:
        return any(repr(group.get(key)) == repr(value) for group in groups)

    flags = []
    class_name = config.optimizer.replace(":", ".").rpartition(".")[2].lower()
    if not any(type(optimizer).__name__.lower() == class_name for optimizer in optimizers):
        flags.append("optimizer")
    if not all(is_in_a_group(key, value) for key, value in config.optimizer_args.items()):
        flags.append("optimizer_args")
    # By now a scheduler may have moved the rate, and has then kept the first one.
    if not any(is_in_a_group(key, config.learning_rate) for key in ("lr", "initial_lr")):
        flags.append("learning_rate")
    if not is_in_a_group("weight_decay", config.weight_decay):
        flags.append("weight_decay")
    return [*flags, "weight_decay_by_name"]


def _missing_from_schedulers(schedulers: Collection[object]) -> list[str]:
    if any(isinstance(scheduler, OneCurve | WarmedPlateau) for scheduler in schedulers):
        return []
    return ["scheduler", "scheduler_args", "warmup", "min_learning_rate"]
