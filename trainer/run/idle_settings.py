"""Say so when a setting can have no effect in this run."""

import math
import os
from collections.abc import Iterable, Iterator, Sized

from torch import nn
from torch.optim import Optimizer

from ..callbacks.loss_spikes import SkipLossSpikes
from ..config import TrainConfig, field_default
from ..data.sources import SampledSource, TrainingData
from ..messages import notice
from ..metrics.window import MetricWindow
from ..model.sync_batch_norm import has_batch_norm
from ..optim.schedulers import OneCurve, Schedule, WarmedPlateau

Finding = tuple[str, object, str]
"""A setting's name, whether it is idle, and why."""


def report_idle_settings(
    config: TrainConfig,
    backend: str,
    model: nn.Module,
    optimizers: Iterable[Optimizer],
    schedule: Schedule,
    data: TrainingData,
    window: MetricWindow,
    has_eval_sets: bool,
) -> None:
    asks_for_evaluation = config.eval_every or config.eval_every_epochs or config.eval_at_start
    if asks_for_evaluation and not has_eval_sets:
        notice('nothing will be evaluated, as build_dataset("eval") returned None.')
    if "WANDB_SWEEP_ID" in os.environ and "wandb" not in config.loggers:
        notice("the wandb sweep will get no metrics from this run. Add --loggers wandb.")
    if "none" in config.loggers and len(set(config.loggers)) > 1:
        notice("`none` has no effect beside other --loggers.")
    findings = [
        *_without_their_partners(
            config, backend, model, optimizers, schedule, window, has_eval_sets
        ),
        *_never_reached(config, schedule, data, has_eval_sets),
    ]
    for name, is_idle, reason in findings:
        if is_idle and getattr(config, name) != field_default(config.__dataclass_fields__[name]):
            notice(f"--{name} has no effect, as {reason}.")


def _without_their_partners(
    config: TrainConfig,
    backend: str,
    model: nn.Module,
    optimizers: Iterable[Optimizer],
    schedule: Schedule,
    window: MetricWindow,
    has_eval_sets: bool,
) -> Iterator[Finding]:
    scheduler = schedule.scheduler
    for name in ("eval_batch_size", "max_eval_batches"):
        yield name, not has_eval_sets, 'build_dataset("eval") returned None'
    is_monitored = config.monitor or schedule.monitor
    yield "monitor_mode", config.monitor_mode and not is_monitored, "there is no --monitor"
    is_constant = isinstance(scheduler, OneCurve) and config.scheduler == "constant"
    yield "min_learning_rate", is_constant, "--scheduler constant never lowers the rate"
    groups = [group for each in optimizers for group in each.param_groups]
    decays = any(group.get("weight_decay") for group in groups)
    yield "decay_norms_and_biases", not (decays or config.weight_decay), "--weight_decay is 0"
    yield "global_batch_size", config.global_batch_tokens, "--global_batch_tokens fills each step"
    yield "drop_last", config.global_batch_tokens, "--global_batch_tokens fills each step"
    yield (
        "sync_batch_norm",
        config.sync_batch_norm and not has_batch_norm(model),
        "the model has no BatchNorm",
    )
    for name in ("compile_backend", "compile_mode"):
        yield name, not config.compile, "--compile is off"
    yield "tf32", window.world.device.type == "cpu", "only a GPU has TF32"
    counts_flops = window.flops_per_token and window.lengths is not None
    yield "peak_flops", not counts_flops, "it needs flops_per_token and a dataset with `lengths`"
    yield "wandb_project", "wandb" not in config.loggers, "wandb is not among the --loggers"
    uses_blocks = config.compile or config.activation_checkpointing or backend not in ("cpu", "ddp")
    yield (
        "blocks",
        not (uses_blocks or config.deterministic or config.fp8),
        "nothing is sharded, compiled or checkpointed",
    )


def _never_reached(
    config: TrainConfig, schedule: Schedule, data: TrainingData, has_eval_sets: bool
) -> Iterator[Finding]:
    scheduler = schedule.scheduler
    total = data.total_steps or math.inf
    is_short = f"the run ends at step {total}"
    yield "stop_at_step", (config.stop_at_step or 0) > total, is_short
    yield "keep_every", (config.keep_every or 0) > total, is_short
    yield "histogram_every", (config.histogram_every or 0) > total, is_short
    yield "profile_steps", config.profile_steps and config.profile_steps[0] > total, is_short
    least = SkipLossSpikes.LEAST_HISTORY
    yield "skip_loss_spikes", total <= least, f"it first watches {least} steps, and {is_short}"
    is_ours = isinstance(scheduler, OneCurve | WarmedPlateau)
    is_rounded_away = 0 < config.warmup < 1 and config.warmup * total <= 0.5
    yield "warmup", is_ours and is_rounded_away, f"it is less than one of {total} steps"

    if config.early_stopping_patience and config.monitor:
        yield (
            "early_stopping_patience",
            *_too_few(config, data, has_eval_sets, config.monitor, config.early_stopping_patience),
        )
    if isinstance(scheduler, WarmedPlateau) and schedule.monitor:
        yield (
            "scheduler",
            *_too_few(config, data, has_eval_sets, schedule.monitor, scheduler.patience + 1),
        )


def _too_few(
    config: TrainConfig, data: TrainingData, has_eval_sets: bool, monitor: str, bad_values: int
) -> tuple[bool, str]:
    """Whether the run ends before a first value and then so many bad ones can have come."""
    steps = data.total_steps - 1 if data.total_steps else math.inf
    count: float
    if not monitor.startswith("eval/"):
        count, flag = steps / config.log_every, "--log_every"
        # A callback's own metric may come with any row.
        if not monitor.startswith("train/"):
            count = math.inf
    elif not has_eval_sets:
        return True, 'build_dataset("eval") returned None'
    else:
        flag = "--eval_every"
        if config.eval_every is not None and not config.eval_every_epochs:
            count = steps / config.eval_every if config.eval_every else 0
        elif config.max_steps and _has_sized_sampler(data):
            count = steps / (data.source.steps_in(0) or 1)
        else:
            count = (data.max_epochs or math.inf) - 1
        if config.eval_every_epochs:
            count = (count + 1) / config.eval_every_epochs - 1
        count += config.eval_at_start
    reason = f"it needs {bad_values + 1} values of {monitor} before the last step"
    return count < bad_values + 1, f"{reason}. Log them more often, with {flag}"


def _has_sized_sampler(data: TrainingData) -> bool:
    return isinstance(data.source, SampledSource) and isinstance(data.source.sampler, Sized)
