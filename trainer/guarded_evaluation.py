"""The loop's evaluations. One may fail or be preempted, and must not take the training along."""

from collections.abc import Callable
from typing import Any, NoReturn

from .callbacks import Hooks
from .errors import Interrupted
from .evaluate import Signalled
from .messages import notify
from .old_run import Run


class GuardedEvaluation:
    def __init__(self, run: Run, hooks: Hooks, evaluate: Callable[[], dict[str, float]]) -> None:
        self.run, self.hooks, self.evaluate = run, hooks, evaluate
        self._is_first = True

    def at_start(self) -> dict[str, float]:
        try:
            return self._evaluate(is_saved=True)  # there is nothing to lose
        except Signalled:
            raise Interrupted(128 + (self.run.stop_signal.received or 15)) from None

    def after_step(self, step_end: dict[str, Any], save_first: bool) -> dict[str, float]:
        """A checkpoint made here holds `step_end`, and a resume from it begins by evaluating."""
        run, progress = self.run, self.run.progress
        was_resumed, progress.before_evaluation = bool(progress.before_evaluation), step_end
        if save_first and not was_resumed:
            # If evaluating kills the process, as running out of memory does, the first one will.
            run.checkpoints.save(wait=self._is_first)
        try:
            metrics = self._evaluate(is_saved=save_first or was_resumed)
        except Signalled:
            stop_for_signal(run)
        progress.before_evaluation, self._is_first = None, False
        return metrics

    def _evaluate(self, is_saved: bool) -> dict[str, float]:
        run, metrics = self.run, None
        try:
            run.may_stop_evaluation = True
            metrics = self.evaluate()
            run.may_stop_evaluation = is_saved  # what a hook has half done cannot be saved
            self.hooks.call("on_evaluate", metrics)
        except (Signalled, Exception) as error:
            # Saving takes every rank, and an exception may have struck only one.
            is_on_all_ranks = isinstance(error, Signalled) or run.world.size == 1
            if is_on_all_ranks and not is_saved and metrics is None:
                run.checkpoints.save(wait=True)
            raise
        finally:
            run.may_stop_evaluation = False
        return metrics


def stop_for_signal(run: Run) -> NoReturn:
    run.checkpoints.wait()
    notify(f"Stopped by a signal and saved at step {run.step}.")
    raise Interrupted(128 + (run.stop_signal.received or 15)) from None
