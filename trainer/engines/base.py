"""What a backend does. The defaults are those of one process that holds the whole model.

An engine joins the other ranks, places the model, runs the backward passes and says where each
parameter lives, as a `Shard`. The norm and the update are written once, against those shards.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import get_total_norm

from ..config import TrainConfig
from ..data.batching import WHOLE_BATCH, MicroBatch
from ..distributed.world import World
from ..errors import TrainerError
from ..messages import warn
from ..model.gradient_hooks import GradientHooks
from ..model.layout import Splitting
from ..model.masters import AllMasters
from ..model.precision import autocast
from ..model.shards import Shard, note_owners
from ..model.structure import Structure, refuse_separated, sharing_memory
from ..model.whole import WholeWeights
from ..model.writes import ForwardWrites, joined_if_small
from .usage import GradientUsage

Optimizers = Mapping[str, torch.optim.Optimizer]
Forward = Callable[[Callable[[Any], Any], MicroBatch, bool], Any]
"""Runs a function on a micro-batch, seeded and under autocast. The flag says that it is a loss."""


class Status(NamedTuple):
    """What one rank may know alone. After the exchange: whether it holds for any rank."""

    signalled: bool = False
    save_is_overdue: bool = False
    time_is_up: bool = False
    loss_is_not_finite: bool = False
    buffers_were_resized: bool = False
    weights_were_written: bool = False
    must_wait: bool = False
    """Whether the update needs the host's decision, and so cannot be queued."""
    is_checked: bool = False
    """Whether the two flags that only the device knows have been read."""


class Engine(ABC):
    shards_model = False
    """Whether a rank holds only a part of the weights."""
    sums_gradients = False
    """Whether `reduce_gradients` leaves the sum over the ranks, and not their mean."""
    can_queue_update = True

    def __init__(self, config: TrainConfig, splitting: Splitting) -> None:
        self.config, self.splitting = config, splitting
        self.world = self.join()
        self.shards: dict[str, Shard] = {}
        self.whole = WholeWeights({})
        self.is_padding = False
        """Whether the micro-batch that last ran forward is one without weight."""
        self.usage = GradientUsage(lambda: self.is_padding)
        self.is_in_pass = False
        self.is_in_micro_batch = False
        """Whether the model is running, forward or backward, on this rank's part of a batch."""
        self._earlier: dict[Shard, torch.Tensor] = {}
        self._others: set[Shard] = set()
        """Those of the optimizers that the pass in hand is not for."""
        self._is_plain = True
        """Whether the pass in hand is just what a plain loop's would be."""
        self._idle: set[str] = set()
        self._loss_scale: float | None = None
        """The scale of the gradients that wait for an update, if any do."""

    # What a backend overrides

    @abstractmethod
    def join(self) -> World:
        """Check this backend's settings, pick the device and meet the other ranks."""

    @abstractmethod
    def place_model(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        """Put the model on the device with rank 0's weights, and say where each one now lives."""

    def backward_micro_batch(self, compute_loss: Callable[[], torch.Tensor], is_last: bool) -> None:
        if (loss := compute_loss()).requires_grad:
            loss.backward()

    def backward_passes(
        self, loss_fn: Callable[[Any], Any], micro_batches: list[MicroBatch], forward: Forward
    ) -> None:
        for micro in micro_batches:
            compute_loss = partial(forward, loss_fn, micro, True)
            self.backward_micro_batch(compute_loss, is_last=micro is micro_batches[-1])
            self.writes.after_micro_batch(counts=micro.weight > 0)

    def reduce_gradients(self, own: Status) -> Status:
        """Leave each shard with its mean gradient over the ranks, and exchange the status."""
        return own

    def copy_masters_to_model(self) -> None:
        for shard in self._with_own_master:
            shard.copy_master_to_model()

    def clear_gradients(self) -> None:
        for shard in self.shards.values():
            shard.clear_gradient()
        self._loss_scale = None

    def call_model(self, work: Callable[[], Any]) -> Any:
        """Run code that calls the model outside training."""
        return work()

    def evaluation_world(self) -> World:
        """The world as an evaluation assigns its batches to ranks."""
        return self.world

    def between_passes(self, sees_gradients: bool) -> AbstractContextManager:
        """A context for a user's code that may touch parameters while the model is not running."""
        return nullcontext()

    @property
    def whole_batch_share(self) -> float:
        """What a rank's gradient counts for, of a loss that every rank computes alike."""
        return 1 / self.world.data_size

    # What they share

    def start(
        self, model: nn.Module, blocks: list[nn.Module], optimizers: Optimizers
    ) -> dict[str, Shard]:
        built = dict(model.named_parameters())
        sharing, self.gradient_hooks = sharing_memory(built), GradientHooks(built)
        self.shards = self.place_model(model, blocks)
        refuse_separated(sharing, self.shards)
        note_owners(model, self.shards)
        self.whole = WholeWeights(self.shards)
        self._with_own_master = [s for s in self.shards.values() if s.master is not s.parameter]
        self.gradient_hooks.attach(self.shards)
        self.structure = Structure(model, self.shards, may_rename=not self.shards_model)
        self.writes = ForwardWrites(self.shards, self.world)
        self.masters = AllMasters(optimizers, self.shards, self.whole, self.world)
        return self.shards

    @contextmanager
    def accumulating(self, optimizers: Optimizers, names: list[str]) -> Iterator[None]:
        """Around a pass, which starts without gradients. Only the named optimizers keep theirs."""
        with self.at_rest():
            gradients = ((shard, shard.gradient()) for shard in self.shards.values())
            self._earlier = {
                s: gradient.clone() for s, gradient in gradients if gradient is not None
            }
            if self._earlier or self._loss_scale is not None:
                self.clear_gradients()
            self._others = set()
            if len(names) < len(optimizers):
                self.masters.follow(optimizers)
                self._others = {*self.shards.values()} - {*self.masters[names[0]].held}
            yield
            while self._earlier:
                shard, earlier = self._earlier.popitem()
                new = shard.gradient()
                shard.set_gradient(earlier if new is None else earlier + new.to(earlier))

    def backward(
        self,
        loss_fn: Callable[[Any], Any],
        micro_batches: list[MicroBatch],
        forward: Forward,
        own_status: Callable[[], Status],
        loss_scale: float,
    ) -> Status:
        """Leave the shards with the whole batch's gradient, as one backward pass over it would."""
        is_split = len(micro_batches) > 1 or self.world.size > 1
        self._is_plain = not (is_split or loss_scale != 1 or self._earlier or self._others)
        self.writes.begin(is_split)
        self.is_in_pass = True
        self.backward_passes(loss_fn, micro_batches, partial(self._forward, forward))
        self.is_in_pass = self.is_in_micro_batch = False
        self.writes.end()
        status = self.reduce_gradients(own_status())
        for shard in self._others:
            shard.clear_gradient()
        # Each loss is its share of the batch's, so the ranks' gradients must add up. Half gradients
        # keep the loss scale until the masters have them.
        factor = 1 if self.config.half_weights else 1 / loss_scale
        factor *= 1 if self.sums_gradients else self.world.data_size
        _multiply((shard.gradient() for shard in self.shards.values()), factor)
        self.gradient_hooks.release()
        self._loss_scale = loss_scale
        return status

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Around a pass that is thrown away, and does not count among the launch's first."""
        with self.writes.undone():
            yield
        self.clear_gradients()

    def checksums_of_weights(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs, on the device, that differ if the last pass has written to a weight."""
        return self.writes.checksums

    def were_weights_written(self) -> bool:
        """On this rank, by the last pass. This waits for the device."""
        return self.writes.were_made()

    def merge_writes(self, micro_batches: int, forward_again: Callable[[], Any]) -> None:
        self.writes.merge(micro_batches, partial(self.call_model, forward_again))

    def forward_passes(
        self, micro_batches: list[MicroBatch], forward: Callable[[MicroBatch], Any], is_split: bool
    ) -> tuple[list[Any], bool]:
        """Without gradients: each micro-batch's result, and whether any wrote to a weight."""

        def run(micro: MicroBatch) -> Any:
            self.is_padding, self.is_in_micro_batch = micro.weight == 0, True
            result = forward(micro)
            self.is_in_micro_batch = False
            self.writes.after_micro_batch(counts=micro.weight > 0)
            return result

        with self.at_rest():
            self.writes.begin(is_split)
            with torch.no_grad():
                results = self.call_model(lambda: list(map(run, micro_batches)))
                self.writes.end()
                if were_written := any(self.world.max([self.writes.were_made()])):
                    once_more = partial(forward, micro_batches[-1])
                    self.writes.merge(len(micro_batches), partial(self.call_model, once_more))
        return results, were_written

    def _forward(self, forward: Forward, function: Any, micro: MicroBatch, is_loss: bool) -> Any:
        self.is_padding, self.is_in_micro_batch = micro.weight == 0, micro.index != WHOLE_BATCH
        result = forward(function, micro, is_loss)
        self.usage.begin_pass()
        for name in self.gradient_hooks.hold(
            self._is_plain
        ):  # the forward pass may have added some
            if not self.shards_model:  # where the engine watches the gathered copies
                self.usage.watch(name, self.shards[name].parameter)
        return result

    def exchange_status(self, own: Status) -> Status:
        return Status(*map(bool, self.world.max(own)))

    def follow_changes(self) -> None:
        """Take in what a user's code has done to the model, or refuse it."""
        self.structure.check()
        self._follow_weights()

    def _follow_weights(self) -> None:
        for shard in self.shards.values():
            if shard.master is not shard.parameter or not shard.was_trainable:
                shard.follow_model()

    def run_gradient_hooks(self, seed: Callable[[], None]) -> None:
        """`seed` makes them draw the same numbers on every rank."""
        if self.gradient_hooks.are_due:
            seed()
            self.gradient_hooks.run(self.whole, self.usage.repeated, self._earlier)
        self.usage.repeated.clear()

    def take_gradients(self, optimizers: Optimizers, name: str) -> list[Shard]:
        """Hand one optimizer's gradients to its masters. Returns those that have one."""
        with self.whole.suspended(then=self._follow_weights):
            self.masters.follow(optimizers)
            return self.masters[name].take_gradients()

    def gradient_norm(self, optimizers: Optimizers, name: str) -> float:
        """`take_gradients`, and then their norm over all ranks."""
        if not (stepped := self.take_gradients(optimizers, name)):
            self._report_no_gradient(name)
            return 0.0
        if self.config.half_weights:
            _multiply((shard.master.grad for shard in stepped), 1 / (self._loss_scale or 1))
        return self.norm_over_ranks(stepped)

    def norm_over_ranks(self, stepped: list[Shard]) -> float:
        return self.norm_on_device(stepped).item()

    def norm_on_device(
        self, stepped: list[Shard], is_void: torch.Tensor | None = None
    ) -> torch.Tensor:
        """In float64. It is NaN on every rank if `is_void` on any."""
        is_split = any(shard.is_piece for shard in stepped)
        own = [_values(shard.master.grad) for shard in stepped if shard.is_primary or not is_split]
        norm = get_total_norm(joined_if_small(own)).to(self.world.device, torch.float64)
        if is_void is not None:
            norm = norm.masked_fill(is_void, math.nan)
        if self.world.size > 1 and is_split:
            dist.all_reduce(norm.square_())
            return norm.sqrt_()
        if self.world.size > 1 and is_void is not None:
            dist.all_reduce(nan_or_zero := norm * 0)
            return norm + nan_or_zero
        return norm

    def update(self, name: str, clip: float) -> None:
        with self.whole.suspended():
            _multiply((shard.master.grad for shard in self.masters[name].stepped), clip)
            self.masters[name].step()
            self.copy_masters_to_model()

    def clear_gradients_of(self, name: str) -> None:
        """While another optimizer's still wait for their update."""
        with self.whole.suspended():
            for shard in self.masters[name].held:
                shard.clear_gradient()

    def _report_no_gradient(self, name: str) -> None:
        fault = (
            f"The loss gave no gradient to any parameter in the optimizer{name and f' {name}'}. "
            "Look for a detach(), an item() or a no_grad() between the model and the loss, and for "
            "frozen weights."
        )
        if len(self.masters) == 1:
            raise TrainerError(fault)
        if name not in self._idle:  # one of several may have no part in some batches
            warn(f"{fault}")
            self._idle.add(name)

    @contextmanager
    def whole_weights(self, shards: list[Shard]) -> Iterator[None]:
        if self.is_in_pass:  # where each weight is whole as soon as it is used
            yield
            return
        with self.between_passes(sees_gradients=True), self.whole(shards):
            yield

    def at_rest(self) -> AbstractContextManager:
        """Inside, every weight is in its shard, with all that was written to it."""
        return self.whole.suspended(then=self.follow_changes)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Around `call_model`: what an evaluation writes to the weights reaches every rank."""
        with self.at_rest(), autocast(self.config.precision, self.world.device):
            with self.writes.on_any_rank():
                yield
            if self._loss_scale is None:
                self.clear_gradients()


def _multiply(tensors: Iterable[torch.Tensor | None], factor: float) -> None:
    if factor != 1 and (present := [tensor for tensor in tensors if tensor is not None]):
        torch._foreach_mul_(present, factor)


def _values(gradient: Any) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient
