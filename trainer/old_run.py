"""A run's parts. The builder makes them, and the loop works with them."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .checkpoint.checkpointer import Checkpointer
from .data.batching import Collator, Fetcher
from .data.sources import TrainingData
from .distributed.signals import StopSignal
from .distributed.world import World
from .engines.base import Engine
from .metrics.media import Media
from .metrics.reporter import Reporter
from .metrics.window import MetricWindow
from .model.buffers import Buffers
from .model.precision import LossScaler
from .model.shards import Shard
from .optim.optimizers import by_name
from .optim.schedulers import Schedule
from .progress import Progress
from .run.folder import RunFolder


class Run:
    """A part is there once it has been built. They are listed in that order."""

    config: Any
    engine: Engine
    world: World
    run_folder: RunFolder
    checkpoints: Checkpointer
    eval_sets: dict[str, Any]
    collator: Collator
    train_fetcher: Fetcher
    training_data: TrainingData
    model: nn.Module
    optimizer: Any
    """One, or a dict of them. `lr_schedule` follows it."""
    model_buffers: Buffers
    parameter_shards: dict[str, Shard]
    lr_schedule: Any
    loss_scaler: LossScaler
    metric_window: MetricWindow
    progress: Progress
    callbacks: list[Any]
    reporter: Reporter

    def __init__(self) -> None:
        self.step = 0
        self.epoch = 0
        self.is_finishing = False
        self.needs_initial_weights = True
        self.stop_signal = StopSignal()
        self.may_stop_evaluation = False
        self.has_own_step = False
        self.updating_optimizer = ""
        self.launched_at = time.monotonic()
        self.media = Media()
        self.callbacks = []

    @property
    def optimizers(self) -> Mapping[str, torch.optim.Optimizer]:
        return by_name(self.optimizer)

    @property
    def schedules(self) -> Mapping[str, Schedule]:
        return by_name(self.lr_schedule)

    def time_is_up(self) -> bool:
        """By rank 0's clock."""
        minutes = self.config.stop_after_minutes
        return (
            bool(minutes and self.world.is_main)
            and time.monotonic() - self.launched_at > 60 * minutes
        )

    def is_signalled(self) -> bool:
        """Whether any rank has had a signal. All ranks must call this."""
        return any(self.world.max([self.stop_signal.received]))

    @property
    def is_complete(self) -> bool:
        return self.is_finishing or self.training_data.is_complete(self.step, self.progress.epoch)
