"""One global batch: its backward passes and its update. backends/engine.py has the rest."""

import math
from collections.abc import Callable
from typing import Any

from .backends.engine import Status
from .callbacks import Hooks
from .data.batching import GlobalBatch, MicroBatch, to_device, weighted_micro_batches
from .data.seeding import seed_generators
from .errors import TrainerError
from .model.precision import autocast
from .run import Run


class Step:
    """What `train_batch` is handed. Every rank must make the same calls on it."""

    def __init__(
        self,
        run: Run,
        hooks: Hooks,
        batch: GlobalBatch,
        loaded: dict[int, Any],
        loss_weight: Callable[[Any], Any] | None,
    ) -> None:
        self.updated = False
        """Whether an update has been applied in this step."""
        self._run, self._hooks, self._engine = run, hooks, run.engine
        self._micro_batches, self._total_weight = weighted_micro_batches(
            batch, loaded, loss_weight, run.train_fetcher, run.world
        )
        self._is_split = len(batch.micro_batches) > 1 or run.world.size > 1
        self._status: Status | None = None
        self._has_gradients = self._has_bad_loss = self._overflowed = False
        self._why_dropped = None if self._micro_batches else "it has no targets"
        run.model_buffers.remember()

    def backward(self, loss_fn: Callable[[Any, Any], Any]) -> None:
        """Add the gradient of `loss_fn(model, batch)`, weighted over all micro-batches and ranks.

        `loss_fn` returns what `training_step` would.
        """
        if not self._micro_batches:
            return
        self._run.model_buffers.begin_pass()
        self._status = self._engine.backward(
            lambda batch: loss_fn(self._run.model, batch),
            self._micro_batches,
            self._forward,
            self._own_status,
            self._run.loss_scaler.scale,
            self._is_split,
        )
        self._has_gradients = True
        self._has_bad_loss |= self._status.loss_is_not_finite

    def update(self) -> bool:
        """Clip, step the optimizer and clear the gradients. Returns whether that was applied.

        All ranks drop an update whose loss or gradient is not finite, or that a callback refuses.
        """
        if not self._micro_batches:
            return False
        if not self._has_gradients:
            raise TrainerError("step.update() has no gradients to apply. Call step.backward first.")
        run, engine = self._run, self._engine
        # So that hooks and optimizers draw the same numbers on every rank.
        seed_generators(run.config.seed, "update", run.step, device=run.world.device)
        engine.run_gradient_hooks()
        problem = next(filter(None, self._hooks.call("before_update")), None)
        if problem is None:
            norm = math.nan if self._has_bad_loss else engine.gradient_norm(run.optimizer)
            self._overflowed = run.loss_scaler.update(math.isfinite(norm))
            if math.isfinite(norm):
                engine.update(clip=min(1.0, (run.config.max_grad_norm or math.inf) / (norm + 1e-6)))
                run.metric_window.keep_step(norm)
                self.updated = True
            else:
                problem = "its loss or gradient is not finite"
        engine.clear_gradients()
        self._has_gradients = self._has_bad_loss = False
        self._why_dropped = problem or self._why_dropped
        return problem is None

    def finish(self) -> Status:
        """The loop calls this after `train_batch`. Returns what the ranks told each other."""
        run = self._run
        if self._has_gradients:
            raise TrainerError(
                "train_batch left gradients without an update. End it with step.update()."
            )
        status = self._status or self._engine.exchange_status(self._own_status())
        if self._why_dropped and not self.updated:
            run.model_buffers.restore()
            limit = run.config.max_bad_steps
            run.progress.count_dropped_step(self._why_dropped, limit, routine=self._overflowed)
        else:
            run.model_buffers.synchronize(status.buffers_were_resized, self._is_split)
            run.progress.bad_steps_in_a_row = 0
        return status

    def _forward(self, function: Callable[[Any], Any], micro: MicroBatch, is_loss: bool) -> Any:
        """Run `function(batch)`. A loss comes back as its share of the whole batch's."""
        run, device = self._run, self._run.world.device
        seed_generators(run.config.seed, "step", run.step, micro.index, device=device)
        run.model_buffers.is_padding = micro.weight == 0
        with autocast(run.config.precision, device):
            result = function(to_device(micro.batch, device))
        if not is_loss:
            return result
        loss = run.metric_window.record(result, micro.weight)
        share = micro.weight / self._total_weight * run.loss_scaler.scale
        return loss if share == 1 else loss * share

    def _own_status(self) -> Status:
        run = self._run
        return Status(
            signalled=run.stop_signal.received > 0,
            save_is_overdue=run.checkpoints.is_overdue(),
            loss_is_not_finite=not run.metric_window.new_losses_are_finite(),
            buffers_were_resized=run.model_buffers.were_resized(),
        )
