"""The training loop: fetch, train, log, evaluate, save, stop. step.py has what one step does."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from .callbacks import Hooks
from .data.batching import GlobalBatch, load
from .errors import Interrupted, TrainerError, notify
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
        self.train_batch, self.loss_weight, self.evaluate = train_batch, loss_weight, evaluate

    def train(self) -> None:
        run, config, progress = self.run, self.run.config, self.run.progress
        if config.eval_at_start and progress.step == 0:
            self._evaluate_and_log()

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
                if self._evaluation_is_due(batch):
                    with run.metric_window.paused():
                        self._evaluate_and_log()
                    if run.is_finishing:
                        self._log_training_metrics()
                run.lr_schedule.advance(step.updated, batch.ends_epoch)

                stopping = run.is_complete or status.signalled or batch.step == config.stop_at_step
                if stopping or status.save_is_overdue or run.checkpoints.is_due(batch.ends_epoch):
                    run.checkpoints.save(wait=stopping)
                if status.signalled and not run.is_complete:
                    notify(f"Stopped by a signal and saved at step {batch.step}.")
                    raise Interrupted(128 + (run.stop_signal.received or 15))
                if stopping:
                    return
                run.metric_window.end_step()

    def _evaluation_is_due(self, batch: GlobalBatch) -> bool:
        every = self.run.config.eval_every
        is_due = batch.ends_epoch if every is None else every > 0 and batch.step % every == 0
        return bool(self.run.eval_sets) and (is_due or self.run.is_complete)

    def _evaluate_and_log(self) -> None:
        metrics = self.evaluate()
        self.hooks.call("on_evaluate", metrics)
        self._log(metrics)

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
            run.progress.consider_best(metrics[config.monitor], config.monitor_mode)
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
        raise TrainerError(f"The monitor {monitor} is not logged. Choose from: {', '.join(known)}.")
