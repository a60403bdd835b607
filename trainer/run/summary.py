"""The table that a run prints before its first step."""

import math
import sys
from collections.abc import Mapping

from torch import nn

from ..checkpoint.format import Checkpoint
from ..config import BACKEND_SETTINGS, TrainConfig, better_direction, usual_direction
from ..data.sources import TrainingData
from ..distributed.world import World
from ..messages import notice, notify, warn
from ..metrics.commands import continue_command
from ..model.shards import Shard
from ..model.sync_batch_norm import batch_norms_of
from .folder import RunFolder
from .settings import changes_since


def print_summary(
    config: TrainConfig,
    world: World,
    task_name: str,
    backend: str,
    model: nn.Module,
    parameter_shards: Mapping[str, Shard],
    data: TrainingData,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
) -> None:
    assert isinstance(config.micro_batch_size, int)
    shards = parameter_shards.values()
    parameters = sum(math.prod(shard.shape) for shard in shards)
    trained = sum(math.prod(shard.shape) for shard in shards if shard.parameter.requires_grad)
    options = "".join(
        f", {name} {getattr(config, name)}"
        for name in BACKEND_SETTINGS
        if getattr(config, name) != getattr(TrainConfig, name)
    )
    micro_batches = -(-config.global_batch_size // config.micro_batch_size)
    batch = (
        f"{config.global_batch_size} samples, in micro-batches of {config.micro_batch_size}: "
        f"{-(-micro_batches // world.data_size)} on each of {world.data_size} data-parallel ranks"
    )
    if config.global_batch_tokens:
        batch = (
            f"{config.global_batch_tokens} tokens, in micro-batches of {config.micro_batch_size}"
        )
    elif micro_batches < world.data_size:
        batch += f" ({world.data_size - micro_batches} idle: lower --micro_batch_size)"
    limits = [
        f"{n} {k}" for k, n in (("epochs", data.max_epochs), ("steps", config.max_steps)) if n
    ]
    lines = {
        "task": config.task or task_name,
        "backend": f"{backend}{options}",
        "ranks": f"{world.size} on {world.device.type}, {config.precision}",
        "parameters": f"{parameters:,} ({trained:,} trained)",
        "batch": batch,
        "steps": f"{data.total_steps or 'to the end of the stream'} (limit: {' or '.join(limits)})",
        "folder": str(folder.location),
        "continue with": continue_command(config),
    }
    if config.overfit_batches:
        lines["overfitting"] = f"the first {config.overfit_batches} batches, over and over"
    if config.monitor:
        lines["best by"] = f"{better_direction(config)} {config.monitor}"
    if checkpoint:
        step = checkpoint.state["progress"]["step"]
        lines["resuming"] = f"after step {step}, from {checkpoint.path}"
        if changes := changes_since(checkpoint.settings, config, ignored=["output_dir"]):
            lines["changed"] = ", ".join(changes)
    notify("\n".join(f"{name:>13}  {text}" for name, text in lines.items()))
    if config.monitor:
        _report_direction(config.monitor, config.monitor_mode)
    if config.global_batch_tokens or config.micro_batch_tokens:
        # The number of micro-batches is not known ahead.
        micro_batches = sys.maxsize
    if (layers := batch_norms_of(model)) and not data.most_micro_batches:
        _report_batch_norm(min(layers), micro_batches, config, world)


def _report_batch_norm(layer: str, micro_batches: int, config: TrainConfig, world: World) -> None:
    if micro_batches <= (world.size if config.sync_batch_norm else 1):
        return
    share = -(-config.global_batch_size // world.size)
    remedy = f"--micro_batch_size {share}{' with --sync_batch_norm' * (world.size > 1)}"
    notice(
        f"BatchNorm, as in {layer or 'the model'}, takes its statistics from a part of the "
        f"batch, so the step depends on the micro-batches and ranks. For the whole batch's, use "
        f"{remedy}."
    )


def _report_direction(monitor: str, given: str | None) -> None:
    usual = usual_direction(monitor)
    if given and usual and given != usual:
        warn(f"--monitor_mode is {given}, but for {monitor} it is usually {usual}.")
