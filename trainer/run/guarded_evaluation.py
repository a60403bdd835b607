"""The loop's evaluations. One may fail or be preempted, and must not take the training along."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NoReturn

from ..callbacks import Hooks
from ..checkpoint.checkpointer import Checkpointer
from ..distributed.signals import Signalled, StopSignal
from ..errors import Interrupted
from ..messages import notify
from ..progress import StepEnd


class GuardedEvaluation:
    def __init__(
        self,
        evaluate: Callable[[], dict[str, float]],
        around: Callable[[], AbstractContextManager],
        hooks: Hooks,
        checkpointer: Checkpointer,
        stop_signal: StopSignal,
    ) -> None:
        """`around` also covers `on_evaluate`, which must see the weights that were evaluated."""
        self.evaluate, self.around, self.hooks = evaluate, around, hooks
        self.checkpointer, self.stop_signal = checkpointer, stop_signal
        self._is_first = True

    def at_start(self) -> dict[str, float]:
        try:
            return self._evaluate(is_saved=True)  # Before the first step, nothing can be lost.
        except Signalled:
            raise Interrupted(self.stop_signal.exit_code) from None

    def after_step(self, step_end: StepEnd, save_first: bool) -> dict[str, float]:
        """A checkpoint made here holds `step_end`, and a resume from it begins by evaluating."""
        progress = self.checkpointer.progress
        was_resumed = progress.before_evaluation is not None
        progress.before_evaluation = step_end
        if save_first and not was_resumed:
            # If evaluating kills the process, as running out of memory does, then the first
            # evaluation will. So only that one waits until the checkpoint is on the disk.
            self.checkpointer.save(wait=self._is_first)
        try:
            metrics = self._evaluate(is_saved=save_first or was_resumed)
        except Signalled:
            stop_for_signal(self.checkpointer, self.stop_signal)
        progress.before_evaluation = None
        self._is_first = False
        return metrics

    def _evaluate(self, is_saved: bool) -> dict[str, float]:
        metrics = None
        try:
            with self.around():
                self.stop_signal.may_end_evaluation = True
                metrics = self.evaluate()
                # A callback may swap the weights as it evaluates. That state must never be saved.
                self.stop_signal.may_end_evaluation = is_saved
                self.hooks.call("on_evaluate", metrics)
        except (Signalled, Exception) as error:
            # Saving takes every rank, and an exception may have struck only one.
            is_on_all_ranks = isinstance(error, Signalled) or self.checkpointer.world.size == 1
            if is_on_all_ranks and not is_saved and metrics is None:
                self.checkpointer.save(wait=True)
            raise
        finally:
            self.stop_signal.may_end_evaluation = False
        return metrics


def stop_for_signal(checkpointer: Checkpointer, stop_signal: StopSignal) -> NoReturn:
    checkpointer.wait()
    notify(f"Stopped by a signal and saved at step {checkpointer.progress.step}.")
    raise Interrupted(stop_signal.exit_code) from None
