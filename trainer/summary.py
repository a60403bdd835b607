"""The table that a run prints before its first step."""

import math

from .checkpoint.format import Checkpoint
from .config import BACKEND_SETTINGS, TrainConfig, stored_settings
from .errors import notify
from .metrics.reporter import continue_command
from .run import Run


def print_summary(run: Run, task_name: str, backend: str, checkpoint: Checkpoint | None) -> None:
    config, world, data = run.config, run.world, run.training_data
    shards = run.parameter_shards.values()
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
        "folder": str(run.run_folder.path),
        "continue with": continue_command(config),
    }
    if config.monitor:
        lines["best by"] = f"{config.monitor_mode} {config.monitor}"
    if checkpoint:
        lines["resuming"] = f"after step {run.step}, from {checkpoint.path}"
        before = checkpoint.settings
        changes = [
            f"{name} {before[name]} -> {value}"
            for name, value in stored_settings(config).items()
            if before.get(name, value) != value and name != "output_dir"
        ]
        if changes:
            lines["changed"] = ", ".join(changes)
    notify("\n".join(f"{name:>13}  {text}" for name, text in lines.items()))
