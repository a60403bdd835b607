"""What FSDP and ZeRO share: both treat the model as units, the blocks and then all the rest."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import _pop_mode_temporarily
from torch.utils._pytree import tree_map_only

from ..config import TrainConfig
from ..data.batching import MicroBatch
from ..distributed.world import World
from ..errors import TrainerError
from ..messages import notice
from ..model.containers import tensors_in
from ..model.layout import Splitting
from ..model.shards import Shard, average_gradients, sparse_parameters
from ..model.writes import changed, checksums, compares_exactly, has_values
from .base import Engine, Forward, Optimizers, Status
from .on_demand import BorrowOnDemand, GatherOnDemand
from .usage import GradientUsage


class Unit:
    """Parameters that are gathered and reduced together."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        self.places = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name in names
        }
        self._built = {name: model.get_parameter(name) for name in names}

    def parameters(self) -> dict[str, Any]:
        """As the modules hold them at this moment."""
        return {
            name: module._parameters.get(key, self._built[name])  # pruning renames a weight
            for name, (module, key) in self.places.items()
        }


class ShardedEngine(Engine):
    def __init__(self, config: TrainConfig, splitting: Splitting) -> None:
        super().__init__(config, splitting)
        self.unmanaged: set[str] = set()
        """The parameters whose gradients the engine cannot reduce."""
        self.on_demand: GatherOnDemand | None = None
        self.latest_name = "A weight"
        """A parameter of the unit that ran last, for messages."""
        self._order = CallOrder(self.world)
        self._is_in_forward = False
        """In a training step's forward pass."""
        self._is_model_running = False
        """In that, or in an evaluation."""
        self._zeros: dict[Unit, torch.Tensor] = {}
        self._ran_without_graph: set[Unit] = set()
        """In the last forward pass. A reentrant checkpoint runs them again during the backward."""
        self._checksums: list[tuple[list[str], torch.Tensor, torch.Tensor]] = []
        self._written: set[str] = set()
        self._passes = 0
        self._borrowed: dict[Shard, tuple[nn.Parameter, torch.Tensor]] = {}
        self._lending: BorrowOnDemand | None = None
        self._lends_again: list[bool] = []
        self._has_lent = False

    def make_units(
        self, model: nn.Module, blocks: list[nn.Module], left_out: set[str]
    ) -> list[Unit]:
        """One for each block, and last the root: all else that is not `left_out`."""
        if sparse := sparse_parameters(model):
            raise TrainerError(
                f"{sparse[0]} has sparse gradients, which cannot be sharded. Drop sparse=True, or "
                "use ddp_train.py."
            )
        names = {p: name for name, p in model.named_parameters() if name not in left_out}
        groups = [[names.pop(p) for p in block.parameters() if p in names] for block in blocks]
        self.units = [Unit(model, group) for group in (*groups, list(names.values()))]
        return self.units

    def start(
        self, model: nn.Module, blocks: list[nn.Module], optimizers: Optimizers
    ) -> dict[str, Shard]:
        shards = super().start(model, blocks, optimizers)
        self._names = {shard: name for name, shard in shards.items()}
        self.on_demand = GatherOnDemand(self.whole, self.world, self.config.timeout)
        self.whole.pause_guard = self.on_demand.paused
        return shards

    def watch_blocks(self, blocks: list[nn.Module], shards: dict[str, Shard]) -> None:
        """The engine must also put `enter_block` and `leave_block` around each one's gathering."""
        self._order = CallOrder(self.world, has_blocks=bool(blocks))
        if blocks and self.shards_model:
            in_blocks = {name: shards[name] for unit in self.units[:-1] for name in unit.places}
            self._lending = BorrowOnDemand(in_blocks, self._borrow)

    def is_bypassed(self) -> bool:
        """Whether a user's code is calling the model between the passes, on whole weights."""
        is_watched = bool(self.on_demand and self.on_demand.is_active)
        return is_watched or bool(self.whole.gathered)

    def between_passes(self, sees_gradients: bool) -> Any:
        has_pieces = any(shard.is_piece for shard in self.shards.values())
        if self.on_demand and (self.shards_model or (sees_gradients and has_pieces)):
            return self.on_demand.watching()
        return nullcontext()

    @contextmanager
    def whole_weights(self, shards: list[Shard]) -> Iterator[None]:
        """In an `eval_loop` lending must pause, or a write would go to a lent copy."""
        is_lending = self._lending and self._lending.is_active and not self.is_in_pass
        with (
            _pop_mode_temporarily() if is_lending else nullcontext(),
            super().whole_weights(shards),
        ):
            yield
        if is_lending:
            self._borrowed = {}  # they may be stale now

    def run_unit(self, unit: Unit, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A unit's forward pass, for which the engine has gathered its parameters."""
        parameters, is_training = unit.parameters(), self._is_in_forward
        self.latest_name = min(parameters, default=self.latest_name)
        is_recomputed = self.is_in_pass and not is_training and unit in self._ran_without_graph
        is_first = is_recomputed or (is_training and unit not in self._zeros)
        needs_zeros = is_first and torch.is_grad_enabled()
        if is_training and not torch.is_grad_enabled():
            self._ran_without_graph.add(unit)
        place_in_order = _next_place_in_backward() if needs_zeros else 0
        is_a_copy = is_training and self.shards_model
        with self.note_forward_writes(parameters) if is_a_copy else nullcontext():
            output = forward(*args, **kwargs)

        for name, parameter in parameters.items() if is_training else ():
            self.usage.watch(name, parameter)
        if needs_zeros and (zero := self._zero_for(parameters, place_in_order)) is not None:
            if is_recomputed:
                output = tree_map_only(
                    torch.Tensor, lambda x: x + zero.to(x.dtype) if x.requires_grad else x, output
                )
            else:
                self._zeros[unit] = zero
        if (
            self.shards_model
            and self._is_model_running
            and parameters
            and unit is not self.units[-1]
        ):
            for tensor in tensors_in(output):
                tensor.register_hook(partial(self._refuse_nested_backward, unit))
        return output

    @contextmanager
    def note_forward_writes(self, parameters: dict[str, Any]) -> Iterator[None]:
        """For weights that no other rank would get a write to. `merge_writes` refuses one."""
        weights = {name: _local(p) for name, p in parameters.items() if has_values(p)}
        is_exact = compares_exactly(self._passes + 1)
        before = {name: w.clone() if is_exact else w for name, w in weights.items()}
        norms = checksums(weights.values())
        yield
        if weights:
            self._checksums.append((list(weights), norms, checksums(weights.values())))
        for name, values in before.items():
            now = _local(parameters[name])  # which may have been pointed at other memory
            if now.data_ptr() != values.data_ptr() and not torch.equal(now, values):
                self._written.add(name)

    def root_forward(self, compute_loss: Callable[[], torch.Tensor]) -> torch.Tensor:
        """A micro-batch's loss, from which every called unit's parameters get a gradient."""
        self._is_in_forward, self._ran_without_graph = True, set()
        last_place = _next_place_in_backward()
        try:
            loss = self.run_unit(self.units[-1], self._lending_to, compute_loss)
        finally:
            self._is_in_forward = False
        zeros, self._zeros = self._zeros, {}
        self._ran_without_graph -= zeros.keys()
        self._order.end_micro_batch()
        if not self.shards_model:  # the loss may still use the weights of a block that has not run
            idle = (u for u in self.units if u not in zeros and u not in self._ran_without_graph)
            parameters = {name: p for unit in idle for name, p in unit.parameters().items()}
            for name, parameter in parameters.items():
                self.usage.watch(name, parameter)
            if (zero := self._zero_for(parameters, last_place)) is not None:
                loss = loss + zero
        return sum(zeros.values(), start=loss)

    def root_call(self, work: Callable[[], Any]) -> Any:
        """Outside training, with the root's parameters gathered."""
        earlier, self._borrowed = self._borrowed, {}
        result = self._lending_to(work)
        self._borrowed = earlier
        return result

    def take_reduced_gradients(self) -> None:
        """Leave each shard with what the engine has reduced, and reduce the others by hand."""
        raise NotImplementedError

    def backward(
        self,
        loss_fn: Callable[[Any], Any],
        micro_batches: list[MicroBatch],
        forward: Forward,
        own_status: Callable[[], Status],
        loss_scale: float,
    ) -> Status:
        def after_passes() -> Status:
            for shard, (copy, before) in self._borrowed.items():
                self._checksums.append(([self._names[shard]], before, checksums([copy])))
            own = own_status()
            return own._replace(must_wait=own.must_wait or bool(self._written))

        self._checksums = []
        return super().backward(loss_fn, micro_batches, forward, after_passes, loss_scale)

    @contextmanager
    def trial(self) -> Iterator[None]:
        passes = self._passes
        with super().trial():
            yield
        self._passes = passes
        self._order.unsettle()

    def checksums_of_weights(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        pairs = super().checksums_of_weights()
        if not self._checksums:
            return pairs
        _, before, after = zip(*self._checksums, strict=True)
        return [*pairs, (torch.cat(before), torch.cat(after))]

    def were_weights_written(self) -> bool:
        for names, before, after in self._checksums:
            self._written.update(names[place] for place in changed(before, after))
        return super().were_weights_written() or bool(self._written)

    def merge_writes(self, micro_batches: int, forward_again: Callable[[], Any]) -> None:
        written = set().union(*self.world.all_gather(self._written))
        if name := next((name for name in self.shards if name in written), None):
            raise TrainerError(
                f"The forward pass writes to {name}, but it has only a copy of a sharded weight. "
                "Write it in a callback's on_step_end, or use ddp_train.py or --zero_stage 2."
            )
        super().merge_writes(micro_batches, forward_again)

    def reduce_gradients(self, own: Status) -> Status:
        for shard, (copy, _) in self._borrowed.items():
            if copy.grad is not None:
                self.usage.used.add(self._names[shard])
        self.usage.used |= {n for n in self.unmanaged if self.shards[n].parameter.grad is not None}
        self._passes += 1

        status, used = self._order.exchange(own, [name in self.usage.used for name in self.shards])
        self._order.end_pass()
        self.take_reduced_gradients()
        self._return_borrowed()
        for shard, is_used in zip(self.shards.values(), used, strict=True):
            if not is_used:
                shard.clear_gradient()
        return Status(*status)

    def used_outside_blocks(self) -> list[str]:
        """The trained weights of which the pass in hand has needed a whole copy."""
        return [
            self._names[shard] for shard, (copy, _) in self._borrowed.items() if copy.requires_grad
        ]

    def clear_gradients(self) -> None:
        super().clear_gradients()
        self.usage.used.clear()

    def _zero_for(self, parameters: dict[str, Any], place_in_order: int) -> torch.Tensor | None:
        trained = {
            n: p for n, p in parameters.items() if p.requires_grad and n not in self.unmanaged
        }
        if not trained:
            return None
        zero = _ZeroGradients.apply(self.usage, [*trained], *trained.values())
        zero.grad_fn._set_sequence_nr(place_in_order)
        return zero

    def _lending_to(self, work: Callable[[], Any]) -> Any:
        self._is_model_running = True
        try:
            with self._lending or nullcontext():
                return work()
        finally:
            self._is_model_running = False

    def _refuse_nested_backward(self, unit: Unit, gradient: torch.Tensor) -> None:
        if self._is_model_running:
            raise TrainerError(
                f"The step takes a gradient of its own through the block of {min(unit.places)}, "
                "after which the engine would give up that block's weights. Use --blocks none, "
                "--zero_stage 2 or ddp_train.py."
            )

    def enter_block(self, number: int, *_: Any) -> None:
        if self.is_bypassed():
            return
        if self._is_in_forward and torch.is_grad_enabled():
            self._order.note(number)
        # Inside a block its weights are whole, and watching every operation would cost time.
        self._lends_again.append(bool(self._lending and self._lending.is_active))
        if self._lending and self._lends_again[-1]:
            self._lending.__exit__(None, None, None)

    def leave_block(self, *_: Any) -> None:
        if self._lends_again and self._lends_again.pop() and self._lending:
            self._lending.__enter__()

    def _borrow(self, shard: Shard) -> Any:
        if shard in self.whole.gathered:
            return shard.whole
        if self._lends_again:  # inside a block after all, under a mode of the user's own
            return shard.parameter
        if shard not in self._borrowed:
            if not self._has_lent:
                notice(
                    f"the step uses {self._names[shard]} outside its block, so every rank "
                    "holds a whole copy of each such weight through the step."
                )
                self._has_lent = True
            if self._is_in_forward:
                self._order.note(len(self.units) + list(self.shards).index(self._names[shard]))
            whole = shard.assemble(shard.weight()).clone()
            copy = nn.Parameter(whole, shard.parameter.requires_grad)
            self._borrowed[shard] = (copy, checksums([copy]))
        return self._borrowed[shard][0]

    def _return_borrowed(self) -> None:
        borrowed, self._borrowed = self._borrowed, {}
        for shard, (copy, _) in borrowed.items():
            if copy.requires_grad:
                average_gradients([copy])
                piece, earlier = shard.select(copy.grad), shard.gradient()  # type: ignore[arg-type]
                shard.set_gradient(
                    piece.clone() if earlier is None else earlier + piece.to(earlier)
                )


class CallOrder:
    """Refuses ranks that call different sharded blocks, which would mix up their weights.

    Each call is checked before it is made, until the calls have settled into one pattern. From then
    on the status exchange checks them, which is too late to keep a collective from failing.
    """

    SETTLED_AFTER = 8
    """Micro-batches in a row with the same calls."""

    def __init__(self, world: World, has_blocks: bool = False) -> None:
        self.world, self.digest = world, 0
        self._has_blocks = self.checks_each_call = has_blocks
        self._calls: list[int] = []
        self._pattern: list[int] = []
        self._repeats = 0

    def note(self, number: int) -> None:
        self.digest = (self.digest * 31 + number + 1) % 1_000_003
        self._calls.append(number)
        if self.checks_each_call:
            self.exchange()

    def end_micro_batch(self) -> None:
        self.note(0)
        self._repeats = self._repeats + 1 if self._calls == self._pattern else 1
        self._pattern, self._calls = self._calls, []

    def end_pass(self) -> None:
        """After an exchange, so that all ranks decide alike."""
        self.checks_each_call = self._has_blocks and self._repeats < self.SETTLED_AFTER

    def unsettle(self) -> None:
        self._repeats = 0
        self.end_pass()

    def exchange(self, *lists: Sequence[bool]) -> list[list[bool]]:
        """One message: whether any rank has set each flag, and the highest and lowest digest."""
        flags = [flag for each in lists for flag in each]
        *maxima, highest, negated_lowest = self.world.max([*flags, self.digest, -self.digest])
        if highest != -negated_lowest:
            raise TrainerError(
                "The ranks called different blocks of the model, but a sharded block needs all "
                "of them at once. Name larger units with --blocks, or use --blocks none."
            )
        answers = map(bool, maxima)
        return [list(itertools.islice(answers, len(each))) for each in lists]


def _local(parameter: Any) -> torch.Tensor:
    return getattr(parameter, "_local_tensor", parameter).data


def _next_place_in_backward() -> int:
    """Autograd numbers its nodes as they are made, and runs those with higher numbers first."""
    return torch.zeros((), requires_grad=True).clone().grad_fn._sequence_nr()  # type: ignore[union-attr]


def _zeros_like(parameter: Any, zero: torch.Tensor) -> torch.Tensor:
    """Without memory of its own. Under tensor parallelism, a gathered weight is still a DTensor."""
    local = getattr(parameter, "_local_tensor", parameter)
    zeros = zero.to(local.dtype).expand(local.shape)
    if local is parameter:
        return zeros
    layout = {"shape": parameter.shape, "stride": parameter.stride()}
    return type(parameter).from_local(zeros, parameter.device_mesh, parameter.placements, **layout)


class _ZeroGradients(torch.autograd.Function):
    """A zero to add to the loss, which gives each of a unit's parameters a zero gradient.

    The ranks must reduce the same gradients, in the same order. This node is placed before the
    unit, so it is the last to run backward: used or not, they then arrive in one fixed order.
    """

    @staticmethod
    def forward(ctx: Any, usage: GradientUsage, names: list[str], *parameters: Any) -> Any:
        zero = torch.zeros((), device=parameters[0].device)
        ctx.gradients = tuple(_zeros_like(parameter, zero) for parameter in parameters)
        usage.zeros.update(zip(names, ctx.gradients, strict=True))
        return zero.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return (None, None, *ctx.gradients)
