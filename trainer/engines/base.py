"""What a backend does. The defaults are those of one process that holds the whole model.

An engine places the model, runs the backward passes, and says where each parameter lives, as a
`Shard`. The update and the checkpoints are written once, against those shards.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import nn

from ..config import TrainConfig
from ..data.batching import WHOLE_BATCH, MicroBatch, to_device
from ..distributed.devices import pick_device
from ..distributed.world import World
from ..model.layout import ModelSplit, Splitting
from ..model.passes import Objective
from ..model.shards import Shard, note_owners, replicate
from ..model.structure import Structure, refuse_separated, sharing_memory
from ..model.whole import WholeWeights
from .gradient_hooks import GradientHooks
from .usage import GradientUsage

if TYPE_CHECKING:
    from .tensor_parallel import TensorSplit

T = TypeVar("T")
AroundWeights = Callable[[Mapping[str, torch.Tensor]], AbstractContextManager]


class Reducer:
    """Adds up the ranks' gradients of the parameters that every rank holds whole.

    This one leaves that to the engine. ddp.py has torch's buckets, and ordered.py has the reducer
    of --deterministic, which takes the place of the engine's own sums.
    """

    is_ordered = False
    leaves_sums = False
    """Whether the gradients are the sum over the ranks afterwards. Otherwise they are the mean."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.whole_batch_share = 1 / world.data_size
        """What one rank's gradient counts for, of a loss that every rank computes alike."""

    def prepare(self, model: nn.Module) -> None:
        """Before the engine places the model."""

    def attach(self, engine: "Engine", blocks: list[nn.Module]) -> None:
        """After the engine has placed the model."""

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        """One micro-batch's backward pass."""
        if loss.requires_grad:
            loss.backward()

    def finish(self) -> None:
        """After a pass's last micro-batch. A parameter that no rank has used keeps no gradient."""


class Engine:
    is_single_process: ClassVar[bool] = False
    """Whether it runs alone, without a process group."""
    usual_reducer: ClassVar[type[Reducer]] = Reducer
    shards_model = False
    """Whether a rank holds only a part of the weights."""
    tensor_split: "TensorSplit | None" = None
    """The layers that it has split over the mesh's tensor axis."""

    def __init__(
        self, config: TrainConfig, world: World, reducer: Reducer, splitting: Splitting
    ) -> None:
        self.config, self.world, self.reducer, self.splitting = config, world, reducer, splitting
        self.shards: dict[str, Shard] = {}
        self.splits: list[ModelSplit] = []
        """The ways in which ranks share the work on one micro-batch."""
        self.whole = WholeWeights({})
        self.usage = GradientUsage(lambda: self.is_padding)
        self.micro_batch: MicroBatch | None = None
        """The one whose forward or backward pass is running."""
        self.is_in_pass = False
        """Whether `forward_backward` is running."""
        self.has_gradients = False
        """Whether a pass has left gradients that wait for an update."""
        self.needs_structure_check = True
        """Whether a user's code may have replaced a parameter since the last check."""
        self.around_gathered_weights: AroundWeights | None = None
        """An audit sets this, to see the gathered copies that a forward pass runs on."""
        self._holds_hooks_back = False

    # What a backend overrides

    @classmethod
    def pick_device(cls) -> torch.device:
        return pick_device()

    @classmethod
    def check_settings(cls, config: TrainConfig, splitting: Splitting) -> None:
        """Refuse what this backend cannot do, before the ranks meet."""

    def place_model(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        """Put the model on the device with rank 0's weights, and say where each one now lives."""
        return replicate(model, self.config, self.world)

    def place_batch(self, batch: Any) -> Any:
        return to_device(batch, self.world.device)

    @property
    def allows_fused_optimizers(self) -> bool:
        """A fused kernel rounds a tensor's end otherwise, so its bits depend on the sharding."""
        return not self.reducer.is_ordered

    def backward_micro_batches(self, objective: Objective, micro_batches: list[MicroBatch]) -> None:
        for micro in micro_batches:
            compute_loss = partial(self._weighted_loss, objective, micro)
            self.backward_micro_batch(compute_loss, is_last=micro is micro_batches[-1])

    def backward_micro_batch(self, compute_loss: Callable[[], torch.Tensor], is_last: bool) -> None:
        self.reducer.backward(compute_loss(), is_last)

    def reduce_gradients(self) -> None:
        """Leave each shard with its gradient over all ranks, or with none if no rank used it."""
        self.reducer.finish()

    def copy_masters_to_model(self) -> None:
        for shard in self._with_own_master:
            shard.copy_master_to_model()

    def clear_gradients(self) -> None:
        for shard in self.shards.values():
            shard.clear_gradient()
        self.usage.used.clear()
        self.has_gradients = False

    def discard_trial(self) -> None:
        """After a pass that was run only to measure it."""
        self.clear_gradients()

    def call_model(self, work: Callable[[], T]) -> T:
        """Run code that calls the model outside a backward pass."""
        return work()

    def check_same_calls(self) -> None:
        """Inside `call_model`: refuse ranks that have not made the same calls to a sharded model.

        It comes before any other collective, in which a rank that is done would wait for ever.
        """

    def gathering_on_demand(self, sees_gradients: bool) -> AbstractContextManager:
        """Inside, a parameter is whole as soon as any code touches it."""
        return nullcontext()

    def follow_weights(self) -> None:
        """Let the masters take in what a user's code has done to the model's parameters."""
        for shard in self.shards.values():
            if shard.master is not shard.parameter or not shard.was_trainable:
                shard.follow_model()

    # What all backends share

    def start(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        self.reducer.prepare(model)
        built = dict(model.named_parameters())
        sharing = sharing_memory(built)
        self.gradient_hooks = GradientHooks(built)
        self.shards = self.place_model(model, blocks)
        self.reducer.attach(self, blocks)

        refuse_separated(sharing, self.shards)
        note_owners(model, self.shards)
        self.whole = WholeWeights(self.shards)
        self.gradient_hooks.attach(self.shards)
        self._structure = Structure(model, self.shards, may_rename=not self.shards_model)
        self._with_own_master = [s for s in self.shards.values() if s.master is not s.parameter]
        return self.shards

    def forward_backward(self, objective: Objective, micro_batches: list[MicroBatch]) -> None:
        """Run this rank's micro-batches, and reduce. This reads nothing from the device."""
        self._holds_hooks_back |= len(micro_batches) > 1
        self.is_in_pass = True
        self.backward_micro_batches(objective, micro_batches)
        self.is_in_pass = False
        self.reduce_gradients()

    @contextmanager
    def accumulating(
        self,
        left_out: list[Shard],
        loss_scale: float,
        correction: Callable[[], torch.Tensor | None],
        seed_hooks: Callable[[], None],
    ) -> Iterator[None]:
        """Around `forward_backward`. Afterwards, `.grad` is what a plain loop's would be.

        Each pass starts without gradients, so that no backend needs to know of several passes or
        optimizers. The earlier gradients are set aside and added back, and `left_out` gets no new
        one. `correction` may give a factor for the new gradients that only the pass has revealed.
        """
        with self.in_shards():
            earlier = self._set_gradients_aside()
            # A user's hook on a parameter must see the gradient that a plain loop would show it.
            self._holds_hooks_back = any(
                (self.world.size > 1, loss_scale != 1, earlier, left_out, self._with_own_master)
            )
            yield
            self.has_gradients = True

            for shard in left_out:
                shard.clear_gradient()
            self._rescale_gradients(loss_scale, correction())
            if self._holds_hooks_back:
                self.gradient_hooks.run(self.whole, self.usage.repeated, earlier, seed_hooks)
            self.usage.repeated.clear()
            while earlier:
                shard, gradient = earlier.popitem()
                new = shard.gradient()
                shard.set_gradient(gradient if new is None else gradient + new.to(gradient))

    def clear_gradients_of(self, shards: list[Shard]) -> None:
        """While another optimizer's gradients still wait for their update."""
        with self.in_shards():
            for shard in shards:
                shard.clear_gradient()

    @property
    def is_padding(self) -> bool:
        """Whether the micro-batch in hand has no weight, and so must leave no trace."""
        return self.micro_batch is not None and self.micro_batch.weight == 0

    @property
    def is_on_own_samples(self) -> bool:
        """Whether the model is running on this rank's part of a global batch."""
        return self.micro_batch is not None and self.micro_batch.index != WHOLE_BATCH

    # A user's code and the library's take turns with the weights

    @contextmanager
    def between_passes(self, sees_gradients: bool) -> Iterator[None]:
        """Around a user's code that may touch parameters while the model is not running."""
        with self.gathering_on_demand(sees_gradients):
            yield
        self.needs_structure_check = True

    def outside_users_code(self) -> AbstractContextManager:
        """Around the library's own work, where a user's code has called it."""
        self.needs_structure_check = True
        return self.whole.pause_gathering()

    @contextmanager
    def whole_weights(self, shards: list[Shard]) -> Iterator[None]:
        if self.is_in_pass:
            yield  # In a pass, each weight is whole as soon as it is used.
            return
        with self.between_passes(sees_gradients=True), self.whole.gathering(shards):
            yield

    @contextmanager
    def in_shards(self, checks_structure: bool = False) -> Iterator[None]:
        """Inside, every weight is in its shard, with all that was written to it.

        If asked, or after a user's code, it first checks that no parameter has been replaced.
        """
        is_in_place = not (self.whole.gathered or self.whole.gathers_on_demand)
        with nullcontext() if is_in_place else self.whole.scattered():
            if checks_structure or self.needs_structure_check:
                self._structure.check()
                self.needs_structure_check = False
            self.follow_weights()
            yield

    def hold_gradient_hooks(self) -> None:
        """Call this after each forward pass, which may have registered more of them."""
        if self._holds_hooks_back or self.usage.arrivals:
            self.usage.begin_micro_batch()
        if not self._holds_hooks_back:
            return
        for name in self.gradient_hooks.hold():
            # An engine that shards the model counts the gradients of its gathered copies instead.
            if not self.shards_model:
                self.usage.watch(name, self.shards[name].parameter)

    def _weighted_loss(self, objective: Objective, micro: MicroBatch) -> torch.Tensor:
        loss = objective.weigh(objective.forward(objective.function, micro), micro)
        self.hold_gradient_hooks()
        return loss

    def _set_gradients_aside(self) -> dict[Shard, torch.Tensor]:
        earlier = {}
        for shard in self.shards.values():
            if (gradient := shard.gradient()) is not None:
                earlier[shard] = gradient.clone()
        if earlier or self.has_gradients:
            self.clear_gradients()
        return earlier

    def _rescale_gradients(self, loss_scale: float, correction: torch.Tensor | None) -> None:
        # Gradients in half precision keep the loss scale until the update.
        factor = 1 if self.config.half_weights else 1 / loss_scale
        if not self.reducer.leaves_sums:
            # Each loss is already its share of the batch's, so the ranks' gradients must add up.
            factor *= self.world.data_size
        if factor == 1 and correction is None:
            return
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for shard in self.shards.values():
            if (gradient := shard.gradient()) is not None:
                by_device.setdefault(gradient.device, []).append(gradient)
        for device, gradients in by_device.items():
            if correction is None:
                torch._foreach_mul_(gradients, factor)
            else:
                torch._foreach_mul_(gradients, (correction * factor).to(device, torch.float32))
