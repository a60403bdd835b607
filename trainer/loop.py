"""The training loop: fetch, train, log, evaluate, save, stop. step.py has what one step does."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .audits.model_audits import ModelAudits
from .audits.same_data import SameDataAudit, refuse_different_batches
from .callbacks import Hooks
from .checkpoint.checkpointer import Checkpointer
from .config import TrainConfig
from .data.batching import Fetcher, GlobalBatch, LoadedBatch, load_epochs
from .data.loss_weights import LossWeight
from .data.sources import TrainingData
from .distributed.signals import StopSignal
from .distributed.world import World
from .errors import ShardError
from .messages import notice, notify
from .metrics.commands import replay_command
from .metrics.window import MetricWindow
from .model.buffers import Buffers
from .model.passes import PassObserver
from .model.precision import LossScaler
from .optim.schedulers import Schedule
from .progress import Position, Progress, StepEnd
from .run.guarded_evaluation import GuardedEvaluation, stop_for_signal
from .run.logbook import Logbook
from .step import NO_TARGETS, Step, StepResult

if TYPE_CHECKING:
    from tqdm import tqdm

AUDIT_FIRST = 10
"""Steps of a launch. One is too few: a teacher that begins as its student's copy changes later."""
AUDIT_EVERY = 100
AUDIT_SPLIT_FIRST = 3
"""The audits of how a batch is split cost about a step each, so they come less often."""

Fetched = tuple[GlobalBatch, dict[int, Any]]


class Status(NamedTuple):
    """What one rank may know alone. After the exchange, it is whether that holds for any rank."""

    is_signalled: bool = False
    save_is_overdue: bool = False
    time_is_up: bool = False
    buffers_were_resized: bool = False


@dataclass(kw_only=True)
class Loop:
    config: TrainConfig
    world: World
    position: Position
    progress: Progress

    data: TrainingData
    fetcher: Fetcher
    loss_weight: LossWeight | None

    make_step: Callable[[LoadedBatch, Sequence[PassObserver]], Step]
    train_batch: Callable[[Step], None]
    audits: ModelAudits
    data_audit: SameDataAudit
    loss_audit: PassObserver | None
    buffers: Buffers
    loss_scaler: LossScaler
    schedules: Mapping[str, Schedule]

    hooks: Hooks
    window: MetricWindow
    logbook: Logbook
    bar: "tqdm | None"
    evaluation: GuardedEvaluation
    has_eval_sets: bool
    checkpointer: Checkpointer
    stop_signal: StopSignal
    launched_at: float

    def train(self) -> None:
        config, position, progress = self.config, self.position, self.progress
        if config.eval_at_start and progress.step == 0:
            self.logbook.log(self.evaluation.at_start())
        if progress.before_evaluation and self._end_saved_step(progress.before_evaluation):
            return

        status = Status()
        epochs = map(self.data_audit.checking, self.data.epochs(progress))
        with closing(load_epochs(epochs, self.fetcher, self.world, config.num_workers)) as fetched:
            for step_of_launch, (batch, loaded) in enumerate(self._saving_at_a_fault(fetched), 1):
                self._advance(batch)
                self.window.begin_step(batch)

                audits_split = self._split_audit_is_due(batch, step_of_launch, status)
                audits_model = audits_split or self._model_audit_is_due(batch, step_of_launch)
                result = self._take_step(batch, loaded, audits_model, audits_split)
                status = self._exchange_status()
                self.buffers.synchronize(status.buffers_were_resized)
                self.hooks.call("on_step_end", bool(result.updated))
                if batch.ends_epoch:
                    self.hooks.call("on_epoch_end")

                if self.bar is not None:
                    self.bar.update()
                if batch.step % config.log_every == 0 or self._is_complete():
                    self.logbook.log_training_metrics()
                step_end = StepEnd(
                    updated=result.updated,
                    ends_epoch=batch.ends_epoch,
                    finishes=position.is_finishing,
                )
                if self._end_step(step_end, self._evaluation_is_due(batch), status):
                    return
                self.window.end_step()

    def _saving_at_a_fault(self, fetched: Iterator[Fetched]) -> Iterator[Fetched]:
        """A shard that cannot be read costs none of the steps before it."""
        first_step = self.progress.step
        try:
            yield from fetched
        except ShardError:
            if self.progress.step > first_step:
                self.checkpointer.save(wait=True)
            raise

    def _advance(self, batch: GlobalBatch) -> None:
        progress = self.progress
        self.position.step, self.position.epoch = batch.step, batch.epoch
        progress.step = batch.step
        progress.epoch = batch.epoch + batch.ends_epoch
        progress.batches_in_epoch = 0 if batch.ends_epoch else progress.batches_in_epoch + 1
        progress.stream_state = batch.stream_state

    def _take_step(
        self, batch: GlobalBatch, loaded: dict[int, object], audits_model: bool, audits_split: bool
    ) -> StepResult:
        if not batch.micro_batches:
            notify(f"Step {batch.step} is left out, as --skip_steps asks.")
            self.progress.skipped_steps += 1
            return StepResult()
        syncs = bool(self.config.sync_batch_norm)
        own_part = LoadedBatch(batch, loaded, self.fetcher, self.world, self.loss_weight, syncs)
        if audits_split and not self.fetcher.is_stream:
            refuse_different_batches(batch, self.world)
        loss_audits = [self.loss_audit] if audits_split and self.loss_audit else []

        unaudited = nullcontext(self.audits.standing_observers)
        with self.audits.auditing(batch.step) if audits_model else unaudited as observers:
            step = self.make_step(own_part, [*observers, *loss_audits])
            step.run(self.train_batch)
        self._count_skipped_updates(step.result)
        return step.result

    def _count_skipped_updates(self, result: StepResult) -> None:
        lowered_loss_scale = False
        if self.loss_scaler.enabled and result.norms:
            lowered_loss_scale = self.loss_scaler.update(all(map(math.isfinite, result.norms)))

        faults = {}
        for name, reason in result.skipped.items():
            if reason == NO_TARGETS and result.updated:
                notice(f"optimizer '{name}' is skipped when its loss has no targets.", once=True)
            else:
                faults[name] = reason
        if not faults:
            self.progress.bad_steps_in_a_row = 0
            return
        name, reason = faults.popitem()
        skipped_part = ""
        if result.updated:
            skipped_part = f"the {name} update" if name else "an update"
        self.window.note_dropped_step()
        limit, command = self.config.max_bad_steps, replay_command(self.config, self.progress.step)
        self.progress.count_skipped_step(reason, limit, lowered_loss_scale, skipped_part, command)

    def _end_step(self, step_end: StepEnd, evaluation_is_due: bool, status: Status) -> bool:
        """Evaluate, advance the schedules and save. Returns whether this launch ends here."""
        position, progress = self.position, self.progress
        is_signalled = status.is_signalled
        is_last = position.step == self.config.stop_at_step or status.time_is_up
        must_save = status.save_is_overdue or self._save_is_due(step_end["ends_epoch"])

        wants_evaluation = self.has_eval_sets and (evaluation_is_due or self._is_complete())
        if wants_evaluation or progress.before_evaluation:
            save_first = must_save or is_last or is_signalled or self._is_complete()
            with self.window.paused():
                self.logbook.log(self.evaluation.after_step(step_end, save_first))
            # A resume from that save repeats the evaluation, so only a new best needs another.
            must_save = progress.best_step == position.step
            is_signalled = self.world.any(self.stop_signal.received > 0)
            if position.is_finishing:
                self.logbook.log_training_metrics()
        for name, schedule in self.schedules.items():
            schedule.advance(name in step_end["updated"], step_end["ends_epoch"])

        is_complete = self._is_complete()
        stops = is_complete or is_signalled or is_last
        if stops or must_save:
            self.checkpointer.save(wait=stops)
        if is_signalled and not is_complete:
            stop_for_signal(self.checkpointer, self.stop_signal)
        return stops

    def _end_saved_step(self, step_end: StepEnd) -> bool:
        """The last launch saved this step before its evaluation, and got no further."""
        self.position.epoch = self.progress.epoch - step_end["ends_epoch"]
        self.position.is_finishing |= step_end["finishes"]
        return self._end_step(step_end, evaluation_is_due=True, status=Status())

    # When things happen

    def _exchange_status(self) -> Status:
        """Rank 0's clock decides. A failed write also calls for a save, which then reports it."""
        config, now, is_main = self.config, time.monotonic(), self.world.rank == 0
        is_overdue = 0 < 60 * config.save_every_minutes < now - self.checkpointer.saved_at
        time_is_up = 0 < 60 * (config.stop_after_minutes or 0) < now - self.launched_at
        status = Status(
            is_signalled=self.stop_signal.received > 0,
            save_is_overdue=(is_main and is_overdue) or self.checkpointer.has_failed,
            time_is_up=is_main and time_is_up,
        )
        if self.world.size == 1:
            return status
        status = status._replace(buffers_were_resized=self.buffers.were_resized())
        # The step has just waited for the device, so this message finds it idle.
        return Status(*self.world.any_on_device(status))

    def _is_complete(self) -> bool:
        if self.position.is_finishing:
            return True
        return self.data.is_complete(self.progress.step, self.progress.epoch)

    def _save_is_due(self, ends_epoch: bool) -> bool:
        config, progress = self.config, self.progress
        for interval in (config.save_every, config.keep_every):
            if interval and progress.step % interval == 0:
                return True
        epochs = config.save_every_epochs
        if epochs is None:
            epochs = 1 if config.save_every is None else 0
        if ends_epoch and epochs and progress.epoch % epochs == 0:
            return True
        return progress.best_step == progress.step

    def _evaluation_is_due(self, batch: GlobalBatch) -> bool:
        config = self.config
        if config.eval_every is not None and not config.eval_every_epochs:
            return config.eval_every > 0 and batch.step % config.eval_every == 0
        epochs = config.eval_every_epochs or 1
        if epochs == int(epochs):
            return batch.ends_epoch and (batch.epoch + 1) % epochs == 0

        # The interval is a fraction of an epoch. It is due if this step has begun a new interval.
        assert batch.steps_in_epoch
        steps_done = batch.steps_in_epoch if batch.ends_epoch else self.progress.batches_in_epoch
        before, now = (
            math.floor((batch.epoch + steps / batch.steps_in_epoch) / epochs + 1e-9)
            for steps in (steps_done - 1, steps_done)
        )
        return now > before

    def _split_audit_is_due(self, batch: GlobalBatch, step_of_launch: int, last: Status) -> bool:
        """In a launch's first steps, and at each save: before a planned one, after a timed one."""
        return (
            step_of_launch <= AUDIT_SPLIT_FIRST
            or batch.step == self.config.stop_at_step
            or self._is_complete()
            or self._save_is_due(batch.ends_epoch)
            or last.save_is_overdue
        )

    def _model_audit_is_due(self, batch: GlobalBatch, step_of_launch: int) -> bool:
        """With those, and also now and then, and before the weights are scored."""
        return (
            step_of_launch <= AUDIT_FIRST
            or step_of_launch % AUDIT_EVERY == 0
            or (self.has_eval_sets and self._evaluation_is_due(batch))
        )
