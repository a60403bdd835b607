"""One global batch: its backward passes and its updates.

The engine runs the passes and adds up the ranks' gradients, and update.py applies them. Nothing
here reads from the device before the end of `update`.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from .config import TrainConfig
from .data.batching import WHOLE_BATCH, LoadedBatch, MicroBatch
from .data.outputs import gather_outputs, in_samplers_order
from .data.seeding import seed_generators
from .engines.base import Engine
from .errors import TrainerError
from .losses.denominators import Denominators, Estimates, denominator_of
from .losses.scalars import Scalars, as_scalars
from .metrics.window import MetricWindow
from .model.buffers import Buffers
from .model.passes import MeanLoss, Objective, Pass, PassObserver
from .model.precision import LossScaler
from .optim.masters import AllMasters
from .update import DeviceNumbers, Updater

ModelFunction = Callable[[Any, Any], Any]
"""A user's function of the model and a batch, such as `training_step`."""

NO_TARGETS = "it has no targets"
NOT_FINITE = "its loss or gradient is not finite"


@dataclass
class StepTools:
    """What every step of a run works with."""

    config: TrainConfig
    model: nn.Module
    engine: Engine
    buffers: Buffers
    masters: AllMasters
    updaters: Mapping[str, Updater]
    loss_scaler: LossScaler
    numbers: DeviceNumbers
    denominator_estimates: Estimates
    window: MetricWindow
    autocast: Callable[[], AbstractContextManager]
    before_update: Callable[[str], str | None]
    """Runs the callbacks for the named optimizer. Returns their reason to skip its update."""


@dataclass
class StepResult:
    """What a step has done so far. Optimizers go by their names."""

    updated: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """With the reason for each."""
    norms: list[float] = field(default_factory=list)
    """Of each gradient that reached an updater."""
    pending: dict[str, list[torch.Tensor] | None] = field(default_factory=dict)
    """Those that wait for an update, with this rank's losses, or None for want of targets."""
    pass_count: int = 0
    update_count: int = 0


class Step:
    """What `train_batch` is handed. Every rank must make the same calls on it.

    `optimizer` is a key of the dict that `build_optimizer` returned. None stands for all of them.
    """

    is_users_own = False
    """Whether a user's `train_batch` makes the calls. own_step.py has the subclass for that."""

    def __init__(
        self, tools: StepTools, batch: LoadedBatch, observers: Sequence[PassObserver] = ()
    ) -> None:
        self._tools = tools
        self._batch = batch
        self._observers = [tools.buffers, *observers]
        self.result = StepResult()
        tools.buffers.remember()

    def run(self, train_batch: Callable[["Step"], None]) -> None:
        """The loop calls this once."""
        train_batch(self)

    @property
    def updated(self) -> bool:
        """Whether any update has been applied in this step."""
        return bool(self.result.updated)

    def backward(self, loss_fn: ModelFunction, optimizer: str | None = None) -> None:
        """Add the gradient of `loss_fn(model, batch)`, weighted over all micro-batches and ranks.

        `loss_fn` returns what `training_step` would.
        """
        batch = self._batch
        micro_batches = batch.by_loss_weight()
        losses = _Losses(self._tools, self.is_users_own, self._denominators())
        if micro_batches:
            objective = Objective(loss_fn, self._forward, losses.weigh)
            mean_loss = MeanLoss(loss_fn, batch, self.is_users_own, losses.has_denominators)
            self._forward_backward(objective, micro_batches, optimizer, losses, mean_loss)
        has_targets = bool(micro_batches) and losses.has_targets
        self._await_update(optimizer, losses.values if has_targets else None)

    def update(self, optimizer: str | None = None) -> bool:
        """Clip, step the optimizer and clear its gradients. Returns whether that was applied.

        All ranks skip an update whose loss or gradient is not finite, or that a callback refuses.
        """
        names = [name for name in self._names(optimizer) if name in self.result.pending]
        if not names:
            argument = "" if optimizer is None else f"optimizer={optimizer!r}"
            raise TrainerError(
                f"step.update({argument}) has no gradients to apply. Call step.backward first."
            )
        were_applied = [self._update(name) for name in names]
        return any(were_applied)

    def backward_joint(
        self, encode: ModelFunction, loss_fn: ModelFunction, optimizer: str | None = None
    ) -> None:
        """For a loss that couples samples, at the memory of one micro-batch.

        `encode(model, batch)` gives a dict of per-sample tensors, and `loss_fn(model, outputs)`
        sees those of the whole global batch, in order.
        """
        from .losses.joint import JointLoss

        tools = self._tools
        losses = _Losses(tools, may_omit_terms=False)
        joint = JointLoss(self._batch, tools.buffers, tools.engine.reducer, tools.config.precision)
        own = self._batch.by_samples()
        micro_batches = joint.cache_outputs(
            own, self._forward_only(encode, own, will_be_replayed=True)
        )
        objective = joint.objective(encode, loss_fn, self._forward, losses.weigh)
        self._forward_backward(objective, micro_batches, optimizer, losses, is_replay=True)
        joint.finish()
        self._await_update(optimizer, losses.values)

    def gather(self, function: ModelFunction) -> Any:
        """Without gradients: the global batch's per-sample outputs, in order, on every rank."""
        own = self._batch.by_samples()
        outputs = self._forward_only(function, own)
        self.result.pass_count += 1
        return in_samplers_order(self._batch, gather_outputs(self._batch, own, outputs))

    def with_samples(self, samples: Iterable[Any]) -> "Step":
        """This step, over other samples, such as generated ones. Every rank passes the same."""
        other = copy.copy(self)  # The copy shares `result`, so both add to the same update.
        other._batch = self._batch.of_other_samples(list(samples), self.result.pass_count)
        return other

    # Passes

    def _denominators(self) -> Denominators | None:
        """They are needed where a batch is split and the task has no `loss_weight`."""
        batch, estimates = self._batch, self._tools.denominator_estimates
        count = len(batch.global_batch.micro_batches)
        if batch.loss_weight is not None or count == 1:
            return None
        return Denominators(estimates, self.result.pass_count, count, batch.size, batch.world)

    def _forward_backward(
        self,
        objective: Objective,
        micro_batches: list[MicroBatch],
        optimizer: str | None,
        losses: "_Losses",
        mean_loss: MeanLoss | None = None,
        is_replay: bool = False,
    ) -> None:
        tools, names = self._tools, self._names(optimizer)
        is_for_one_of_several = len(names) < len(tools.updaters)
        tools.window.begin_pass(names, has_own_name=is_for_one_of_several)
        others = tools.masters.outside(names[0]) if is_for_one_of_several else []
        seed_hooks = partial(self._seed, "hooks", count=self.result.pass_count)
        # From here to the end of the update, no operation is given a number that may change.
        for micro in micro_batches:
            losses.factor_of(micro)
        for name in names:
            tools.updaters[name].prepare()

        with tools.engine.accumulating(
            others, tools.loss_scaler.scale, losses.correction, seed_hooks
        ):
            this_pass = self._begin_pass(
                objective.function, micro_batches, is_replay=is_replay, loss=mean_loss
            )
            tools.engine.forward_backward(objective, micro_batches)
            self._end_pass(this_pass)
        self.result.pass_count += 1

    def _forward_only(
        self,
        function: ModelFunction,
        micro_batches: list[MicroBatch],
        will_be_replayed: bool = False,
    ) -> list[Any]:
        engine = self._tools.engine
        with engine.in_shards(checks_structure=True), torch.no_grad():
            this_pass = self._begin_pass(function, micro_batches, will_be_replayed)
            outputs = engine.call_model(lambda: [self._forward(function, m) for m in micro_batches])
            self._end_pass(this_pass)
        return outputs

    def _forward(self, function: ModelFunction, micro: MicroBatch) -> Any:
        """A micro-batch draws the same random numbers on whichever rank it runs."""
        tools = self._tools
        tools.engine.micro_batch = micro
        for observer in self._observers:
            observer.before_micro_batch(micro)
        self._seed("step", micro.index, count=self.result.pass_count)
        with tools.autocast():
            return function(tools.model, tools.engine.place_batch(micro.batch))

    def _begin_pass(
        self,
        function: ModelFunction,
        micro_batches: list[MicroBatch],
        will_be_replayed: bool = False,
        is_replay: bool = False,
        loss: MeanLoss | None = None,
    ) -> Pass:
        is_split = will_be_replayed or len(micro_batches) > 1 or self._tools.engine.world.size > 1
        run_again = partial(self._run_again, function, micro_batches[-1])
        this_pass = Pass(function, micro_batches, is_split, is_replay, run_again, loss)
        for observer in self._observers:
            observer.before_pass(this_pass)
        return this_pass

    def _end_pass(self, this_pass: Pass) -> None:
        for observer in self._observers:
            observer.after_pass(this_pass)
        self._tools.engine.micro_batch = None

    def _run_again(self, function: ModelFunction, micro: MicroBatch) -> None:
        """For an observer that must see what one more forward pass does to the weights."""
        unobserved = copy.copy(self)
        unobserved._observers = []
        buffers = self._tools.buffers.snapshot()
        self._tools.engine.call_model(partial(unobserved._forward, function, micro))
        self._tools.buffers.go_back_to(buffers)

    # Updates

    def _await_update(self, optimizer: str | None, losses: list[torch.Tensor] | None) -> None:
        pending = self.result.pending
        for name in self._names(optimizer):
            if losses is None:
                pending.setdefault(name, None)
            else:
                pending[name] = [*(pending.get(name) or []), *losses]

    def _update(self, name: str) -> bool:
        tools, result = self._tools, self.result
        losses = result.pending.pop(name)
        reason_to_skip = NO_TARGETS if losses is None else self._ask_callbacks(name)
        if not reason_to_skip:
            reason_to_skip = self._apply(name, losses or [])

        if reason_to_skip:
            result.skipped[name] = reason_to_skip
            tools.window.drop_step(name)
            tools.buffers.restore()
        else:
            result.updated.append(name)
            tools.window.keep_step(result.norms[-1], name)
            if self.is_users_own or result.pending:
                # A later update of this step may be skipped, and must not undo this one's buffers.
                tools.buffers.remember()

        if result.pending:
            tools.engine.clear_gradients_of(tools.masters[name].held)
        else:
            tools.engine.clear_gradients()
        result.update_count += 1
        return not reason_to_skip

    def _ask_callbacks(self, name: str) -> str | None:
        # Callbacks and optimizers that add noise must draw the same numbers on every rank.
        self._seed("update", count=self.result.update_count)
        return self._tools.before_update(name)

    def _apply(self, name: str, losses: list[torch.Tensor]) -> str | None:
        """Returns the reason, if the updater has skipped the update."""
        tools = self._tools
        with tools.engine.in_shards():
            tools.masters.follow_optimizers()
            norm = tools.updaters[name].apply(losses)
        # This is the step's one wait for the device. It brings the logged values along.
        self.result.norms.append(tools.window.read_with(norm))
        return None if math.isfinite(self.result.norms[-1]) else NOT_FINITE

    def _names(self, optimizer: str | None) -> list[str]:
        return list(self._tools.updaters) if optimizer is None else [optimizer]

    def _seed(self, label: str, *place: int, count: int) -> None:
        """The first of a step's passes or updates has no number, and each later one has its own."""
        number = (count,) if count else ()
        step, device = self._batch.global_batch.step, self._tools.engine.world.device
        seed_generators(self._tools.config.seed, label, step, *place, *number, device=device)


@dataclass
class _Losses:
    """This rank's losses in one pass."""

    tools: StepTools
    may_omit_terms: bool
    denominators: Denominators | None = None
    values: list[torch.Tensor] = field(default_factory=list)
    has_targets: bool = True
    """False if the global batch has no targets for any term that the loss function returns."""

    def weigh(self, returned: Any, micro: MicroBatch) -> torch.Tensor:
        """From what a loss function returned to this micro-batch's share of the batch's loss."""
        if isinstance(returned, torch.Tensor) and returned.ndim == 0 and micro.terms is None:
            scalars = {"loss": returned}
        else:
            scalars, has_targets = as_scalars(returned, micro, self.may_omit_terms)
            self.has_targets &= has_targets
        loss = scalars["loss"]
        denominator = denominator_of(loss) if self.denominators else None
        if loss.dtype.itemsize < 4:
            loss = loss.float()  # In fp16, the scaled loss itself could overflow.
        if denominator is not None and micro.weight > 0:
            return self._weigh_by(denominator, loss, scalars, micro)

        # Every rank computes the loss of the whole batch, but it must be logged only once.
        is_duplicate = micro.index == WHOLE_BATCH and not self.tools.engine.world.is_main
        if micro.weight > 0 and not is_duplicate:
            self.values.append(loss.detach())
            self.tools.window.record(scalars, micro.weight)
        return loss * self.factor_of(micro).to(loss.dtype)

    def factor_of(self, micro: MicroBatch) -> torch.Tensor:
        """Its share of the batch's loss, times the loss scale."""
        factor = micro.share * self.tools.loss_scaler.scale
        # A padding micro-batch may have the index of a real one, and needs a tensor of its own.
        return self.tools.numbers.of(("share", micro.index, micro.weight > 0), factor)

    def _weigh_by(
        self, denominator: torch.Tensor, loss: torch.Tensor, scalars: Scalars, micro: MicroBatch
    ) -> torch.Tensor:
        """Where the denominator is zero, the loss is NaN and the micro-batch must not count."""
        assert self.denominators
        window = self.tools.window
        self.values.append(loss.detach().masked_fill(denominator == 0, 0))
        window.record({"loss": scalars.pop("loss")}, self.denominators.weights[micro.index])
        window.record(scalars, micro.weight * denominator.sign())
        factor = self.denominators.share_of(micro, denominator) * self.tools.loss_scaler.scale
        return loss * factor.to(loss.dtype)

    def correction(self) -> torch.Tensor | None:
        return self.denominators.correction() if self.denominators else None

    def has_denominators(self) -> bool:
        return bool(self.denominators and self.denominators.own)
