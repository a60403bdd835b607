"""What rank 0 shows and logs: the summary, the progress bar, the rows of metrics, the result."""

from __future__ import annotations

import json
import math
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from .config import BACKEND_SETTINGS, TrainConfig, stored_settings
from .errors import Interrupted, notify, require_extra
from .loggers import LOGGERS, Logger
from .progress import Progress

if TYPE_CHECKING:
    from .base import Trainer
    from .checkpoint_format import Checkpoint


class Reporter:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.folder = trainer, trainer.run_folder
        self.loggers: dict[str, Logger] = {}
        self.bar: Any = None
        if "tensorboard" in trainer.config.loggers:
            require_extra("tensorboard")

    def __enter__(self) -> Reporter:
        trainer = self.trainer
        if trainer.world.is_main:
            for name in ("curves", *trainer.config.loggers):
                if name in LOGGERS and name not in self.loggers:
                    with self._survivable(name):
                        settings = stored_settings(trainer.config)
                        self.loggers[name] = LOGGERS[name](self.folder, settings, trainer.step)
            if sys.stderr.isatty():
                total = trainer.training_data.total_steps
                self.bar = tqdm(initial=trainer.step, total=total, unit="step", dynamic_ncols=True)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()
        for name, logger in list(self.loggers.items()):
            with self._survivable(name):
                logger.close(failed=kind not in (None, Interrupted))
        if kind is Interrupted:
            notify(f"Continue with: {continue_command(self.trainer.config)}")

    def advance(self) -> None:
        if self.bar is not None:
            self.bar.update()

    def log(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        if not self.trainer.world.is_main:
            return
        row = {"step": step, "epoch": epoch, **metrics}
        with (
            self._survivable("metrics.jsonl"),
            (self.folder.path / "metrics.jsonl").open("a") as file,
        ):
            file.write(json_line(row))
        for name, logger in list(self.loggers.items()):
            with self._survivable(name):
                logger.log(row)

        brief = ("train/loss", "train/lr", "train/samples_per_second")
        shown = {k: v for k, v in metrics.items() if k in brief or k.startswith("eval/")}
        if self.bar is not None and "train/lr" in metrics:
            self.bar.set_description(f"epoch {epoch}", refresh=False)
            self.bar.set_postfix_str(
                f"loss {metrics.get('train/loss', math.nan):.4g}", refresh=False
            )
        else:
            total = self.trainer.training_data.total_steps or "?"
            notify(f"step {step}/{total}  epoch {epoch}  {format_metrics(shown)}")

    def print_result(self, progress: Progress, is_complete: bool) -> None:
        config = self.trainer.config
        if not is_complete:
            notify(f"Saved at step {progress.step}. Continue with: {continue_command(config)}")
            return
        final = {k: v for k, v in progress.metrics.items() if k.startswith(("eval/", "train/loss"))}
        notify(f"Result at step {progress.step}: {format_metrics(final)}")
        if progress.best_step is not None:
            notify(
                f"Best {config.monitor}: {progress.best_value:.6g}, at step {progress.best_step}"
            )
        if progress.skipped_steps:
            notify(f"Skipped steps: {progress.skipped_steps}")
        notify(f"The run's files are in {self.folder.path}")

    @contextmanager
    def _survivable(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            notify(f"Warning: logging to {name} failed ({error!r}). Training goes on without it.")
            self.loggers.pop(name, None)


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.6g}" for name, value in metrics.items())


def json_line(row: Mapping[str, float]) -> str:
    """JSON has no NaN, so a value that is not finite is written as null."""
    return json.dumps({k: v if math.isfinite(v) else None for k, v in row.items()}) + "\n"


def continue_command(config: TrainConfig) -> str:
    words = [sys.executable, sys.argv[0]]
    if script := os.environ.get("SAMESTEP_SCRIPT"):
        settings = [
            f"{name}={os.environ[name]}" for name in ("NPROC", "ENTRY") if name in os.environ
        ]
        words = [*(["env", *settings] if settings else []), "sh", script]
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        words = ["torchrun", f"--nproc-per-node={os.environ['LOCAL_WORLD_SIZE']}", sys.argv[0]]
    is_dropped = False
    for word in sys.argv[1:]:
        if word.startswith("-") and not word[1:2].isdigit():
            is_dropped = word.partition("=")[0] in ("--output_dir", "--overwrite", "--stop_at_step")
        if not is_dropped:
            words.append(word)
    return shlex.join([*words, "--output_dir", str(config.output_dir)])


def print_summary(trainer: Trainer, checkpoint: Checkpoint | None) -> None:
    config, world, data = trainer.config, trainer.world, trainer.training_data
    shards = trainer.parameter_shards.values()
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
        "task": config.task or type(trainer).__name__,
        "backend": f"{trainer.backend}{options}",
        "ranks": f"{world.size} on {world.device.type}, {config.precision}",
        "parameters": f"{parameters:,} ({trained:,} trained)",
        "batch": batch,
        "steps": f"{data.total_steps or 'to the end of the stream'} (limit: {' or '.join(limits)})",
        "folder": str(trainer.output_dir),
        "continue with": continue_command(config),
    }
    if config.monitor:
        lines["best by"] = f"{config.monitor_mode} {config.monitor}"
    if checkpoint:
        lines["resuming"] = f"after step {trainer.step}, from {checkpoint.path}"
        before = checkpoint.settings
        changes = [
            f"{name} {before[name]} -> {value}"
            for name, value in stored_settings(config).items()
            if before.get(name, value) != value and name != "output_dir"
        ]
        if changes:
            lines["changed"] = ", ".join(changes)
    notify("\n".join(f"{name:>13}  {text}" for name, text in lines.items()))
