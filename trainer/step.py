"""One global batch: its backward passes and its updates. backends/engine.py has the rest."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .callbacks import Hooks
from .checkpoint.fingerprints import fingerprint_dataset
from .data.batching import MicroBatch, to_device
from .data.loaded_batch import LoadedBatch
from .data.seeding import seed_generators
from .engines.base import Forward, Status
from .errors import TrainerError
from .losses.joint import JointLoss
from .losses.scalars import as_scalars
from .messages import notice, warn
from .model.precision import autocast
from .old_run import Run
from .queued_update import decides_on_update, may_queue_update, queue_update

ModelFunction = Callable[[Any, Any], Any]
NO_TARGETS, NOT_FINITE = "it has no targets", "its loss or gradient is not finite"


@dataclass
class _SoFar:
    """What a step has done. Those that `with_samples` makes share it."""

    passes: int = 0
    updates: int = 0
    calls: int = 0
    waiting: dict[str, str | None] = field(default_factory=dict)
    """The optimizers that have had a backward pass, each with any reason to drop its update."""
    updated: list[str] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)
    gradients_were_finite: list[bool] = field(default_factory=list)
    status: Status | None = None
    check: Callable[[], str | None] | None = None
    """What is left to check of the last pass, if its update is to be queued first."""


class Step:
    """What `train_batch` is handed. Every rank must make the same calls on it.

    `optimizer` is a key of the dict that `build_optimizer` returned. None stands for all of them.
    """

    def __init__(self, run: Run, hooks: Hooks, batch: LoadedBatch) -> None:
        self._run, self._hooks, self._batch, self._so_far = run, hooks, batch, _SoFar()
        run.model_buffers.remember()
        self._seed_own_code()

    def backward(self, loss_fn: ModelFunction, optimizer: str | None = None) -> None:
        """Add the gradient of `loss_fn(model, batch)`, weighted over all micro-batches and ranks.

        `loss_fn` returns what `training_step` would.
        """
        if not callable(loss_fn):
            raise TrainerError(
                "step.backward takes a function, which it calls on each micro-batch: "
                f"step.backward(self.training_step). It got a {type(loss_fn).__name__}."
            )
        with self._call("backward", optimizer) as names:
            micro_batches, total = self._batch.by_loss_weight()
            losses: list[bool] = []
            if self._batch.has_idle_samples and self._run.config.sync_batch_norm:
                warn(
                    "a micro-batch whose loss_weight is 0 does not run, so BatchNorm's "
                    "statistics lack its samples, and the step depends on the number of ranks.",
                    once=True,
                )

            def forward(function: Any, micro: MicroBatch, is_loss: bool) -> Any:
                result = self._forward(function, micro)
                if not is_loss:
                    return result
                scalars, has_targets = as_scalars(result, micro, total, self._run.has_own_step)
                losses.append(has_targets)
                return self._share_of_loss(scalars, micro, total)

            problem: str | None = NO_TARGETS
            if micro_batches:
                problem = self._backward(loss_fn, micro_batches, forward, names)
            self._await_update(names, problem if all(losses) else NO_TARGETS)

    def update(self, optimizer: str | None = None) -> bool:
        """Clip, step the optimizer and clear its gradients. Returns whether that was applied.

        All ranks drop an update whose loss or gradient is not finite, or that a callback refuses.
        """
        with self._call("update", optimizer) as names:
            if not (names := [name for name in names if name in self._so_far.waiting]):
                raise TrainerError(
                    f"{_spelt('update', optimizer)} has no gradients to apply. Call step.backward "
                    "first."
                )
            return any(list(map(self._update, names)))

    def backward_joint(
        self, encode: ModelFunction, loss_fn: ModelFunction, optimizer: str | None = None
    ) -> None:
        """For a loss that couples samples, at the memory of one micro-batch.

        `encode(model, batch)` gives a dict of per-sample tensors, and `loss_fn(model, outputs)`
        sees those of the whole global batch, in order.
        """
        with self._call("backward_joint", optimizer) as names:
            joint = JointLoss(self._run, self._batch, self._forward, self._share_of_loss)
            joint.encode(partial(encode, self._run.model))
            forward = partial(joint.forward, partial(loss_fn, self._run.model))
            problem = self._backward(encode, joint.micro_batches, forward, names)
            joint.finish()
            self._await_update(names, problem)

    def gather(self, function: ModelFunction) -> Any:
        """Without gradients: the global batch's per-sample outputs, in order, on every rank."""
        run = self._run
        with self._call("gather"):
            run.model_buffers.begin_pass()
            micro_batches = self._batch.by_samples()
            forward = partial(self._forward, partial(function, run.model))
            outputs, _ = run.engine.forward_passes(micro_batches, forward, self._batch.is_split)
            self._so_far.passes += 1
            return self._batch.in_order(self._batch.from_all_ranks(micro_batches, outputs))

    def with_samples(self, samples: Iterable[Any]) -> "Step":
        """This step, over other samples, such as generated ones. Every rank passes the same."""
        samples, other = list(samples), copy.copy(self)
        contents = [getattr(sample, "__dict__", None) or sample for sample in samples]
        with self._call(f"with_samples({fingerprint_dataset(contents, None)['sha256'][:8]})"):
            size, number = self._run.config.micro_batch_size, self._so_far.passes
            other._batch = self._batch.of_other_samples(samples, size, number)
        return other

    @property
    def updated(self) -> bool:
        """Whether any update has been applied in this step."""
        return bool(self._so_far.updated)

    def finish(self) -> tuple[list[str], Status]:
        """For the loop: the optimizers that were updated, and what the ranks told each other."""
        run, so_far = self._run, self._so_far
        with self._call("finish"):
            if so_far.waiting:
                raise TrainerError(
                    "train_batch left gradients without an update. End it with "
                    f"{_spelt('update', next(iter(so_far.waiting)) or None)}."
                )
            status = so_far.status
            if status is None or run.has_own_step:  # which may have gone on after its last pass
                status = run.engine.exchange_status(self._own_status())
            finite = so_far.gradients_were_finite
            overflowed = bool(finite) and run.loss_scaler.update(all(finite))
            for name in [k for k, v in so_far.dropped.items() if v == NO_TARGETS and self.updated]:
                notice(f"the optimizer {name} rests in steps without targets for it.", once=True)
                del so_far.dropped[name]
            if not so_far.dropped:
                run.progress.bad_steps_in_a_row = 0
            else:
                name, reason = list(so_far.dropped.items())[-1]
                part = (f"the {name} update" if name else "an update") if self.updated else ""
                run.progress.count_dropped_step(reason, run.config.max_bad_steps, overflowed, part)
            if self.updated or not so_far.dropped:
                run.model_buffers.synchronize(status.buffers_were_resized, self._batch.is_split)
        return so_far.updated, status

    def _backward(
        self, function: ModelFunction, micro_batches: list[Any], forward: Forward, names: list[str]
    ) -> str | None:
        """Returns a reason to drop the update, if there is one."""
        run, so_far = self._run, self._so_far
        run.model_buffers.begin_pass()
        run.metric_window.begin_pass(names, has_own_name=len(names) < len(run.optimizers))
        function, queues = partial(function, run.model), may_queue_update(run)
        once_more = partial(forward, function, micro_batches[-1], False)
        check = partial(self._check, len(micro_batches), once_more)
        with run.engine.accumulating(run.optimizers, names):
            own_status = partial(self._own_status, is_checked=not queues)
            scale = run.loss_scaler.scale
            status = run.engine.backward(function, micro_batches, forward, own_status, scale)
            so_far.status, so_far.check = status, None if status.must_wait else check
            problem = check() if status.must_wait else None
            run.engine.run_gradient_hooks(partial(self._seed, "hooks", count=so_far.passes))
        so_far.passes += 1
        return problem

    def _check(self, micro_batches: int, forward_again: Callable[[], Any]) -> str | None:
        """Act on what only the device knows of a pass: its losses, and writes to the weights."""
        engine, status = self._run.engine, self._so_far.status
        if not (status and status.is_checked):
            status = self._so_far.status = engine.exchange_status(self._own_status())
        if status.weights_were_written:
            engine.merge_writes(micro_batches, forward_again)
        return NOT_FINITE if status.loss_is_not_finite else None

    def _forward(self, function: Callable[[Any], Any], micro: MicroBatch) -> Any:
        device = self._run.world.device
        self._seed("step", micro.index, count=self._so_far.passes)
        self._run.model_buffers.is_padding = micro.weight == 0
        with autocast(self._run.config.precision, device):
            return function(to_device(micro.batch, device))

    def _share_of_loss(self, scalars: Any, micro: MicroBatch, total_weight: float) -> Any:
        loss = self._run.metric_window.record(scalars, micro.weight)
        share = micro.weight / total_weight * self._run.loss_scaler.scale
        return loss if share == 1 else loss * share

    def _await_update(self, names: list[str], problem: str | None) -> None:
        waiting = self._so_far.waiting
        for name in names:
            if waiting.get(name, NO_TARGETS) == NO_TARGETS or problem == NOT_FINITE:
                waiting[name] = problem

    def _update(self, name: str) -> bool:
        run, engine, so_far = self._run, self._run.engine, self._so_far
        problem, norm = so_far.waiting.pop(name), None
        check, so_far.check = so_far.check, None
        if problem != NO_TARGETS:
            self._seed("update", count=so_far.updates)  # so that all ranks draw the same numbers
            run.updating_optimizer = name
            if refusal := next(filter(None, self._hooks.call("before_update")), None):
                problem = refusal
            else:
                norm = queue_update(run) if check else None
                if norm is None:
                    norm = math.nan if problem or check and check() else self._apply(name)
                so_far.gradients_were_finite.append(math.isfinite(norm))
                problem = None if math.isfinite(norm) else NOT_FINITE
        elif check:
            check()
        if problem or norm is None:
            so_far.dropped[name] = problem or NO_TARGETS
            run.metric_window.drop_step(name)
            run.model_buffers.restore()
        else:
            so_far.updated.append(name)
            run.metric_window.keep_step(norm, name)
            if run.has_own_step or so_far.waiting:  # a later update may yet be dropped
                run.model_buffers.keep()
        if so_far.waiting:
            engine.clear_gradients_of(name)
        else:
            engine.clear_gradients()
        so_far.updates += 1
        return not problem

    def _apply(self, name: str) -> float:
        """Update with the host deciding, unless the norm that this returns is not finite."""
        run = self._run
        if math.isfinite(norm := run.engine.gradient_norm(run.optimizers, name)):
            limit = run.config.max_grad_norm or math.inf
            run.engine.update(name, min(1.0, limit / (norm + 1e-6)))
        return norm

    def _seed(self, label: str, *place: int, count: int) -> None:
        """The first of a step's passes or updates has no number, and each later one has its own."""
        run, number = self._run, (count,) if count else ()
        seed_generators(run.config.seed, label, run.step, *place, *number, device=run.world.device)

    def _seed_own_code(self) -> None:
        """So that what `train_batch` draws between its calls is the same on every rank."""
        if self._run.has_own_step:
            self._seed("train_batch", count=self._so_far.calls)
            self._so_far.calls += 1

    @contextmanager
    def _call(self, method: str, optimizer: str | None = None) -> Iterator[list[str]]:
        """Checks a call of the user's, and gives the names of the optimizers that it is for."""
        run = self._run
        with run.engine.whole.pause_guard():
            if run.has_own_step and (calls := run.world.if_different(_spelt(method, optimizer))):
                raise TrainerError(
                    f"In step {run.step}, the ranks' train_batch made different calls: {calls}. "
                    "Decide by values that all ranks have, such as those of step.gather."
                )
            if optimizer is not None and not (optimizer and optimizer in list(run.optimizers)):
                known = ", ".join(run.optimizers) or "one, without a name"
                raise TrainerError(
                    f"There is no optimizer {optimizer!r:.40}. build_optimizer returned {known}."
                )
            yield list(run.optimizers) if optimizer is None else [optimizer]
            self._seed_own_code()

    def _own_status(self, is_checked: bool = True) -> Status:
        """With `is_checked`, this waits for the device."""
        run, engine = self._run, self._run.engine
        needs_host = engine.writes.has_copies or engine.gradient_hooks.are_due
        return Status(
            signalled=run.stop_signal.received > 0,
            save_is_overdue=run.checkpoints.is_overdue(),
            time_is_up=run.time_is_up(),
            loss_is_not_finite=is_checked and not run.metric_window.new_losses_are_finite(),
            buffers_were_resized=run.model_buffers.were_resized(),
            weights_were_written=is_checked and engine.were_weights_written(),
            must_wait=is_checked or needs_host or any(map(decides_on_update, run.callbacks)),
            is_checked=is_checked,
        )


def _spelt(method: str, optimizer: str | None) -> str:
    """A call as the user wrote it, for messages."""
    if method == "finish" or method.endswith(")"):
        return "no more" if method == "finish" else f"step.{method}"
    return f"step.{method}({'' if optimizer is None else f'optimizer={optimizer!r:.40}'})"
