"""The training loop: fetch, train, log, evaluate, save, stop. step.py has what one step does."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from .cadence import evaluation_is_due
from .callbacks import Hooks
from .config import better_direction
from .data.batching import load
from .data.loaded_batch import LoadedBatch
from .engines.base import Status
from .guarded_evaluation import GuardedEvaluation, stop_for_signal
from .old_run import Run
from .run.monitors import check_monitors
from .step import Step


class Loop:
    def __init__(
        self,
        run: Run,
        hooks: Hooks,
        train_batch: Callable[[Step], None],
        loss_weight: Callable[[Any], Any] | None,
        evaluate: Callable[[], dict[str, float]],
    ) -> None:
        self.run, self.hooks = run, hooks
        self.train_batch, self.loss_weight = train_batch, loss_weight
        self.evaluation = GuardedEvaluation(run, hooks, evaluate)

    def train(self) -> None:
        run, config, progress = self.run, self.run.config, self.run.progress
        if config.eval_at_start and progress.step == 0:
            self._log(self.evaluation.at_start())
        if step_end := progress.before_evaluation:  # the last launch got no further
            run.epoch = progress.epoch - step_end["ends_epoch"]
            run.is_finishing |= step_end["finishes"]
            updated, ends_epoch = step_end["updated"], step_end["ends_epoch"]
            if self._end_step(updated, ends_epoch, evaluates=True, status=Status()):
                return

        batches = run.training_data.global_batches(progress, config.micro_batch_size)
        with closing(load(batches, run.train_fetcher, run.world, config.num_workers)) as fetched:
            for batch, loaded in fetched:
                run.step, run.epoch = batch.step, batch.epoch
                progress.advance(batch.ends_epoch, batch.stream_state)
                run.metric_window.begin_step(batch)

                on_rank = LoadedBatch(batch, loaded, self.loss_weight, run.train_fetcher, run.world)
                step = Step(run, self.hooks, on_rank)
                self.train_batch(step)
                updated, status = step.finish()
                self.hooks.call("on_step_end", step.updated)
                if batch.ends_epoch:
                    self.hooks.call("on_epoch_end")

                run.reporter.advance()
                if batch.step % config.log_every == 0 or run.is_complete:
                    self._log_training_metrics()
                is_due = evaluation_is_due(config, batch, progress.batches_in_epoch)
                if self._end_step(updated, batch.ends_epoch, is_due, status):
                    return
                run.metric_window.end_step()

    def _end_step(
        self, updated: list[str], ends_epoch: bool, evaluates: bool, status: Status
    ) -> bool:
        """Evaluate, advance the schedules and save. Returns whether this launch ends here."""
        run, progress, signalled = self.run, self.run.progress, status.signalled
        is_last = run.step == run.config.stop_at_step or status.time_is_up
        must_save = status.save_is_overdue or run.checkpoints.is_due(ends_epoch)
        if progress.before_evaluation or (run.eval_sets and (evaluates or run.is_complete)):
            step_end = {"updated": updated, "ends_epoch": ends_epoch, "finishes": run.is_finishing}
            save_first = must_save or is_last or signalled or run.is_complete
            with run.metric_window.paused():
                self._log(self.evaluation.after_step(step_end, save_first))
            # A resume from that save repeats the evaluation, so only a new best needs another.
            must_save, signalled = progress.best_step == run.step, run.is_signalled()
            if run.is_finishing:
                self._log_training_metrics()
        for name, schedule in run.schedules.items():
            schedule.advance(name in updated, ends_epoch)

        stopping = run.is_complete or signalled or is_last
        if stopping or must_save:
            run.checkpoints.save(wait=stopping)
        if signalled and not run.is_complete:
            stop_for_signal(run)
        return stopping

    def _log_training_metrics(self) -> None:
        run = self.run
        row = run.metric_window.flush(run.optimizer, run.progress.skipped_steps)
        for schedule in run.schedules.values() if row else ():
            row |= schedule.named_rate()
        self._log(row)

    def _log(self, metrics: dict[str, float]) -> None:
        run, config = self.run, self.run.config
        if not metrics:
            return
        self.hooks.call("on_log", metrics)
        run.reporter.log(run.step, run.epoch, metrics)
        run.progress.metrics.update(metrics)
        for schedule in run.schedules.values():
            schedule.observe(metrics)
        if config.monitor in metrics and run.step > 0:
            run.progress.consider_best(metrics[config.monitor], better_direction(config))
        check_monitors(run, metrics)
