"""What rank 0 shows and logs as a run goes: the progress bar, the rows of metrics, the result."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..config import TrainConfig, stored_command, stored_settings
from ..distributed.world import World
from ..errors import Interrupted, TrainerError, require_extra
from ..messages import notify, progress_bar, warn
from ..progress import Progress
from .commands import continue_command
from .loggers import LOGGERS, Logger, RunFolder
from .media import Item


class Reporter:
    def __init__(
        self,
        config: TrainConfig,
        world: World,
        folder: RunFolder,
        first_step: int,
        total_steps: int | None,
        own_loggers: Callable[[], Iterable[Logger]] = tuple,
    ) -> None:
        self.config, self.world, self.folder = config, world, folder
        self.first_step, self.total_steps = first_step, total_steps
        self._own_loggers = own_loggers
        self.loggers: dict[str, Logger] = {}
        self.bar: Any = None
        if "tensorboard" in config.loggers:
            require_extra("tensorboard")

    def __enter__(self) -> "Reporter":
        if self.world.is_main:
            step, settings = self.first_step, stored_settings(self.config)
            for name in ("curves", *self.config.loggers):
                if name in LOGGERS and name not in self.loggers:
                    with self._survivable(name), _command_without_secrets(self.config):
                        self.loggers[name] = LOGGERS[name](self.folder, settings, step)
            for number, logger in enumerate(self._own_loggers(), 1):
                self.loggers[f"{type(logger).__name__} ({number})"] = logger
            self.bar = progress_bar(initial=step, total=self.total_steps, unit="step")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()
        for name, logger in list(self.loggers.items()):
            with self._survivable(name):
                logger.close(failed=kind not in (None, Interrupted))
        if kind is Interrupted:
            notify(f"Continue with: {continue_command(self.config)}")

    def log(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        if not self.world.is_main:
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

        brief = ("train/loss", "train/reward", "train/lr", "train/samples_per_second")
        shown = {k: v for k, v in metrics.items() if k in brief or k.startswith("eval/")}
        if self.bar is not None and "train/lr" in metrics:
            self.bar.set_description(f"epoch {epoch}", refresh=False)
            self.bar.set_postfix_str(
                f"loss {metrics.get('train/loss', math.nan):.4g}", refresh=False
            )
        else:
            total = self.total_steps or "?"
            notify(f"step {step}/{total}  epoch {epoch}  {format_metrics(shown)}")

    def log_media(self, item: Item) -> None:
        for name, logger in list(self.loggers.items()):
            with self._survivable(name):
                getattr(logger, item.method)(item.name, item.value, item.step)

    def print_result(self, progress: Progress, is_complete: bool) -> None:
        config = self.config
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
        notify(f"The run's files are in {self.folder.location}")

    @contextmanager
    def _survivable(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warn(f"logging to {name} failed ({error!r}). Training goes on without it.")
            self.loggers.pop(name, None)


@contextmanager
def _command_without_secrets(config: TrainConfig) -> Iterator[None]:
    """wandb records `sys.argv` as it starts, and has no setting to put in its place."""
    raw, sys.argv = sys.argv, stored_command(config)
    try:
        yield
    finally:
        sys.argv = raw


def check_loggers(names: list[str]) -> None:
    known = [name for name in LOGGERS if name != "curves"]
    if set(names) - {*known, "none"}:
        raise TrainerError(f"--loggers takes {', '.join(known)} or none, not {' '.join(names)}.")


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.6g}" for name, value in metrics.items())


def json_line(row: Mapping[str, float]) -> str:
    """JSON has no NaN, so a value that is not finite is written as null."""
    return json.dumps({k: v if math.isfinite(v) else None for k, v in row.items()}) + "\n"
