"""The training loop: fetch, train, log, evaluate, save, stop. step.py has what one step does."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from .backends.engine import Status
from .callbacks import Hooks
from .checkpoint.run_folder import FalseStart
from .config import better_direction
from .data.batching import load
from .guarded_evaluation import GuardedEvaluation, stop_for_signal
from .run import Run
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
            if self._end_step(step_end["updated"], step_end["ends_epoch"], Status()):
                return

        batches = run.training_data.global_batches(progress, config.micro_batch_size)
        with closing(load(batches, run.train_fetcher, run.world, config.num_workers)) as fetched:
            for batch, loaded in fetched:
                run.step, run.epoch = batch.step, batch.epoch
                progress.advance(batch.ends_epoch, batch.stream_state)
                run.metric_window.begin_step(batch)

                step = Step(run, self.hooks, batch, loaded, self.loss_weight)
                self.train_batch(step)
                status = step.finish()
                self.hooks.call("on_step_end", step.updated)

                run.reporter.advance()
                if batch.step % config.log_every == 0 or run.is_complete:
                    self._log_training_metrics()
                if self._end_step(step.updated, batch.ends_epoch, status):
                    return
                run.metric_window.end_step()

    def _end_step(self, updated: bool, ends_epoch: bool, status: Status) -> bool:
        """Evaluate, advance the schedule and save. Returns whether this launch ends here."""
        run, progress = self.run, self.run.progress
        is_last, signalled = run.step == run.config.stop_at_step, status.signalled
        must_save = status.save_is_overdue or run.checkpoints.is_due(ends_epoch)
        if progress.before_evaluation or self._evaluation_is_due(ends_epoch):
            step_end = {"updated": updated, "ends_epoch": ends_epoch, "finishes": run.is_finishing}
            save_first = must_save or is_last or signalled or run.is_complete
            with run.metric_window.paused():
                self._log(self.evaluation.after_step(step_end, save_first))
            # A resume from that save repeats the evaluation, so only a new best needs another.
            must_save, signalled = progress.best_step == run.step, run.is_signalled()
            if run.is_finishing:
                self._log_training_metrics()
        run.lr_schedule.advance(updated, ends_epoch)

        stopping = run.is_complete or signalled or is_last
        if stopping or must_save:
            run.checkpoints.save(wait=stopping)
        if signalled and not run.is_complete:
            stop_for_signal(run)
        return stopping

    def _evaluation_is_due(self, ends_epoch: bool) -> bool:
        every = self.run.config.eval_every
        is_due = ends_epoch if every is None else every > 0 and self.run.step % every == 0
        return bool(self.run.eval_sets) and (is_due or self.run.is_complete)

    def _log_training_metrics(self) -> None:
        run = self.run
        self._log(run.metric_window.flush(run.optimizer, run.progress.skipped_steps))

    def _log(self, metrics: dict[str, float]) -> None:
        run, config = self.run, self.run.config
        if not metrics:
            return
        self.hooks.call("on_log", metrics)
        run.reporter.log(run.step, run.epoch, metrics)
        run.progress.metrics.update(metrics)
        run.lr_schedule.observe(metrics)
        if config.monitor in metrics and run.step > 0:
            run.progress.consider_best(metrics[config.monitor], better_direction(config))
        check_monitors(run, metrics)


def check_monitors(run: Run, metrics: dict[str, float]) -> None:
    """A metric's name can be checked only when the first of its kind has been computed."""
    known = run.progress.metrics
    evaluated = not run.eval_sets or any(name.startswith("eval/") for name in metrics)
    for monitor in (run.config.monitor, run.lr_schedule.monitor):
        if monitor is None or monitor in known or not evaluated:
            continue
        if monitor.startswith("train/") and "train/loss" not in known:
            continue
        raise FalseStart(f"The monitor {monitor} is not logged. Choose from: {', '.join(known)}.")
