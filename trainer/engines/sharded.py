"""What FSDP and ZeRO share: both treat the model as units, the blocks and then all the rest."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ..config import TrainConfig
from ..distributed.world import World
from ..errors import TrainerError
from ..messages import notice
from ..model.containers import tensors_in
from ..model.layout import Splitting
from ..model.shards import Shard, average_gradients, sparse_parameters
from ..torch_internals import (
    MANAGED_BY_FSDP,
    next_backward_priority,
    tree_map_only,
    without_function_mode,
)
from .base import Engine, Reducer, T
from .call_order import CallOrder
from .on_demand import CopyOnDemand, GatherOnDemand
from .zero_gradients import zero_with_gradients_for

_COMPILED_CALLER = (
    "Your own torch.compile includes a call to a sharded block, whose gathering and reducing "
    "cannot be compiled. Drop it and use --compile, which compiles the inside of each block."
)


@torch.compiler.disable(reason=_COMPILED_CALLER)
def _refuse_compiled_caller() -> None:
    raise TrainerError(_COMPILED_CALLER)


class Unit:
    """Parameters that are gathered and reduced together."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        self.places: dict[str, tuple[nn.Module, str]] = {}
        for name in names:
            path, _, key = name.rpartition(".")
            self.places[name] = (model.get_submodule(path), key)
        self._built = {name: model.get_parameter(name) for name in names}
        self.stays_gathered = False
        """Whether a block keeps its gathered weights from its forward pass to its backward."""

    def parameters(self) -> dict[str, Any]:
        """As the modules hold them at this moment. Pruning may have renamed one."""
        return {
            name: module._parameters.get(key, self._built[name])
            for name, (module, key) in self.places.items()
        }


class ShardedEngine(Engine):
    def __init__(
        self, config: TrainConfig, world: World, reducer: Reducer, splitting: Splitting
    ) -> None:
        super().__init__(config, world, reducer, splitting)
        self.units: list[Unit] = []
        """One for each block, and last the root, which has all other parameters."""
        self.unmanaged: set[str] = set()
        """The parameters whose gradients the backend cannot reduce."""
        self.latest_name = "A weight"
        """A parameter of the unit that ran last, for messages."""
        self.zeros: dict[Unit, torch.Tensor] = {}
        """For each unit that the forward pass has run so far: see zero_gradients.py."""
        self.is_in_training_forward = False
        self.call_order = CallOrder(world)
        self._calls_outside_training: CallOrder | None = None
        """Those of the `call_model` that is running. Each is compared, as they have no pattern."""
        self._generating_modules: list[nn.Module] = []
        self._is_model_running = False
        """In a training step's forward pass, or in an evaluation."""
        self._ran_without_graph: set[Unit] = set()
        """In the last forward pass. A reentrant checkpoint runs these again during the backward."""
        self._gather_on_demand: GatherOnDemand | None = None

        # A step may use a block's weight outside that block, and then gets a whole copy of it.
        self._copy_on_demand: CopyOnDemand | None = None
        self._copies: dict[Shard, nn.Parameter] = {}
        self._has_copied = False
        self._audits_of_copies = ExitStack()
        self._audits_of_blocks = ExitStack()
        self._entered_blocks: list[bool] = []
        """For each block that is running, whether copying was switched off as it began."""

    def take_reduced_gradients(self) -> None:
        """Leave each shard with what the backend has reduced, and reduce the unmanaged ones."""
        raise NotImplementedError

    # Setting up

    def make_units(
        self, model: nn.Module, blocks: list[nn.Module], left_out: set[str]
    ) -> list[Unit]:
        if sparse := sparse_parameters(model):
            raise TrainerError(
                f"{sparse[0]} has sparse gradients, which cannot be sharded. Drop sparse=True, or "
                "use ddp_train.py."
            )
        names = {p: name for name, p in model.named_parameters() if name not in left_out}
        groups = [[names.pop(p) for p in block.parameters() if p in names] for block in blocks]
        self.units = [Unit(model, group) for group in (*groups, list(names.values()))]
        return self.units

    def watch_blocks(self, blocks: list[nn.Module], shards: dict[str, Shard]) -> None:
        """The backend must also put `enter_block` and `leave_block` around each one's gathering."""
        self.call_order = CallOrder(self.world, has_blocks=bool(blocks))
        if blocks and self.shards_model:
            in_blocks = {name: shards[name] for unit in self.units[:-1] for name in unit.places}
            self._copy_on_demand = CopyOnDemand(in_blocks, self._whole_copy_of)

    def start(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        shards = super().start(model, blocks)
        # transformers takes this mark to mean that all ranks must call the same modules. It then
        # turns LayerDrop off, which is wrong, and lets `generate` wait for all, which is needed.
        inside_blocks = {module for block in blocks for module in block.modules()}
        for module in set(model.modules()) - inside_blocks:
            vars(module).pop(MANAGED_BY_FSDP, None)
        if self._copy_on_demand:
            self._generating_modules = [m for m in model.modules() if hasattr(type(m), "generate")]
        self._names = {shard: name for name, shard in shards.items()}
        self._has_pieces = any(shard.is_piece for shard in shards.values())
        self._gather_on_demand = GatherOnDemand(self.whole, self.world)
        self.whole.pause_gathering = self._gather_on_demand.paused
        self.whole.gathers_on_demand = True
        return shards

    # A user's code between the passes

    def gathering_on_demand(self, sees_gradients: bool) -> AbstractContextManager:
        is_needed = self.shards_model or (sees_gradients and self._has_pieces)
        if self._gather_on_demand and is_needed:
            return self._gather_on_demand.watching()
        return nullcontext()

    def is_bypassed(self) -> bool:
        """Whether a user's code is calling the model between the passes, on whole weights."""
        if torch.compiler.is_compiling():  # Every call of a block begins by asking this.
            _refuse_compiled_caller()
        if self._gather_on_demand and self._gather_on_demand.is_active:
            return True
        return bool(self.whole.gathered)

    @contextmanager
    def whole_weights(self, shards: list[Shard]) -> Iterator[None]:
        if self.is_in_pass or not (self._copy_on_demand and self._copy_on_demand.is_active):
            with super().whole_weights(shards):
                yield
            return
        # This is an `eval_loop`. Copying must pause, or a write would go to a copy.
        with without_function_mode(), super().whole_weights(shards):
            yield
        self._copies = {}

    # The forward pass

    def root_forward(self, compute_loss: Callable[[], torch.Tensor]) -> torch.Tensor:
        """A micro-batch's loss, from which every called unit's parameters get a gradient."""
        self.is_in_training_forward = True
        self._ran_without_graph = set()
        lowest_priority = next_backward_priority()
        try:
            with self._audits_of_blocks:
                loss = self.run_unit(self.units[-1], self._run_model, compute_loss)
        finally:
            self.is_in_training_forward = False
        zeros, self.zeros = self.zeros, {}
        self._ran_without_graph -= zeros.keys()
        self.call_order.end_micro_batch()

        if not self.shards_model:
            # Every weight is whole here, so the loss may use those of a block that has not run.
            not_run: dict[str, torch.Tensor] = {}
            for unit in self.units:
                if unit not in zeros and unit not in self._ran_without_graph:
                    not_run |= unit.parameters()
            self._count_gradients_of(not_run)
            if (zero := self._zero_for(not_run, lowest_priority)) is not None:
                loss = loss + zero
        return sum(zeros.values(), start=loss)

    def root_call(self, work: Callable[[], T]) -> T:
        """Outside training, with the root's parameters gathered."""
        steps_copies, self._copies = self._copies, {}
        outer_calls = self._calls_outside_training
        self._calls_outside_training = CallOrder(self.world, self._copy_on_demand is not None)
        try:
            result = self._run_model(work)
            self.check_same_calls()
        finally:
            self._calls_outside_training = outer_calls
        self._copies = steps_copies
        return result

    def check_same_calls(self) -> None:
        if self._calls_outside_training:
            self._calls_outside_training.end_micro_batch()

    def run_unit(self, unit: Unit, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A unit's forward pass, for which the backend has gathered its parameters."""
        parameters = unit.parameters()
        self.latest_name = min(parameters, default=self.latest_name)
        if self.is_in_training_forward:
            output = self._run_in_forward(unit, parameters, partial(forward, *args, **kwargs))
        elif self.is_in_pass and unit in self._ran_without_graph:
            output = self._run_in_backward(parameters, partial(forward, *args, **kwargs))
        else:
            output = forward(*args, **kwargs)

        is_sharded_block = self.shards_model and bool(parameters) and unit is not self.units[-1]
        if is_sharded_block and self._is_model_running:
            for tensor in tensors_in(output):
                tensor.register_hook(partial(self._refuse_nested_backward, unit))
        return output

    def showing_to_audit(self, gathered: Mapping[str, torch.Tensor]) -> AbstractContextManager:
        """Around code that runs on gathered copies, where a write would reach no other rank."""
        if self.around_gathered_weights is None or not self.shards_model:
            return nullcontext()
        return self.around_gathered_weights(gathered)

    def enter_block(self, number: int, *_: object) -> None:
        if self.is_bypassed():
            return
        # Without a graph, a block needs the other ranks only if its weights must be gathered.
        if torch.is_grad_enabled() or self.shards_model:
            self._note_call(number)
        # Inside a block its weights are whole, and looking at every operation would cost time.
        copying = self._copy_on_demand
        self._entered_blocks.append(copying is not None and copying.is_active)
        if copying and self._entered_blocks[-1]:
            copying.__exit__(None, None, None)

    def leave_block(self, *_: object) -> None:
        was_copying = self._entered_blocks.pop() if self._entered_blocks else False
        if self._copy_on_demand and was_copying:
            self._copy_on_demand.__enter__()

    def _note_call(self, number: int) -> None:
        if self._calls_outside_training:
            self._calls_outside_training.note(number)
        elif self.is_in_training_forward:
            self.call_order.note(number)

    def _run_model(self, work: Callable[[], T]) -> T:
        self._is_model_running = True
        for module in self._generating_modules:
            vars(module)[MANAGED_BY_FSDP] = True
        try:
            with self._copy_on_demand or nullcontext():
                return work()
        except RuntimeError as error:
            if _COMPILED_CALLER in str(error):  # With fullgraph=True, torch only quotes it.
                raise TrainerError(_COMPILED_CALLER) from None
            raise
        finally:
            self._is_model_running = False
            for module in self._generating_modules:
                vars(module).pop(MANAGED_BY_FSDP, None)

    def _run_in_forward(
        self, unit: Unit, parameters: dict[str, Any], forward: Callable[[], Any]
    ) -> Any:
        needs_zero = torch.is_grad_enabled() and unit not in self.zeros
        if not torch.is_grad_enabled():
            self._ran_without_graph.add(unit)
        priority = next_backward_priority()
        with self.showing_to_audit(parameters):
            output = forward()
        if unit.stays_gathered:
            # The rest of the forward pass can still write to these gathered weights.
            self._audits_of_blocks.enter_context(self.showing_to_audit(parameters))
        self._count_gradients_of(parameters)
        if needs_zero and (zero := self._zero_for(parameters, priority)) is not None:
            self.zeros[unit] = zero
        return output

    def _run_in_backward(self, parameters: dict[str, Any], forward: Callable[[], Any]) -> Any:
        """A reentrant checkpoint runs a backward pass of its own, so the zero joins its output."""
        priority = next_backward_priority()
        output = forward()
        zero = self._zero_for(parameters, priority) if torch.is_grad_enabled() else None
        if zero is None:
            return output

        def with_zero(tensor: torch.Tensor) -> torch.Tensor:
            return tensor + zero.to(tensor.dtype) if tensor.requires_grad else tensor

        return tree_map_only(torch.Tensor, with_zero, output)

    def _count_gradients_of(self, parameters: Mapping[str, torch.Tensor]) -> None:
        for name, parameter in parameters.items():
            self.usage.watch(name, parameter)

    def _zero_for(
        self, parameters: Mapping[str, torch.Tensor], priority: int
    ) -> torch.Tensor | None:
        trained = {
            name: parameter
            for name, parameter in parameters.items()
            if parameter.requires_grad and name not in self.unmanaged
        }
        return zero_with_gradients_for(trained, self.usage, priority) if trained else None

    def _refuse_nested_backward(self, unit: Unit, gradient: torch.Tensor) -> None:
        if self._is_model_running:
            raise TrainerError(
                f"The step takes a gradient of its own through the block of {min(unit.places)}, "
                "after which the engine would give up that block's weights. Use --blocks none, "
                "--zero_stage 2 or ddp_train.py."
            )

    def _whole_copy_of(self, shard: Shard) -> nn.Parameter:
        if shard in self.whole.gathered:
            return shard.whole
        if self._entered_blocks:
            # A function mode of the user's own has kept ours switched on inside a block.
            return shard.parameter
        if shard in self._copies:
            return self._copies[shard]

        name = self._names[shard]
        if not self._has_copied:
            notice(
                f"the step uses {name} outside its block, so every rank holds a whole copy of each "
                "such weight through the step."
            )
            self._has_copied = True
        self._note_call(len(self.units) + list(self.shards).index(name))
        whole = shard.assemble(shard.weight()).clone()
        copy = self._copies[shard] = nn.Parameter(whole, shard.parameter.requires_grad)
        if self.is_in_pass:
            self._audits_of_copies.enter_context(self.showing_to_audit({name: copy}))
        return copy

    # After the backward passes

    def reduce_gradients(self) -> None:
        self._audits_of_copies.close()
        self.reducer.finish()
        copies, self._copies = self._copies, {}
        for shard, copy in copies.items():
            if copy.grad is not None:
                self.usage.used.add(self._names[shard])
        for name in self.unmanaged:
            if self.shards[name].parameter.grad is not None:
                self.usage.used.add(name)

        self.call_order.end_pass()
        self.take_reduced_gradients()
        for shard, copy in copies.items():
            if copy.requires_grad:
                self._add_gradient_of_copy(shard, copy)
        self._drop_unused_gradients()

    def _drop_unused_gradients(self) -> None:
        """The backend has reduced zeros for them. Only a rank that has one needs the answer."""
        shards = list(self.shards.values())
        used_here = [name in self.usage.used for name in self.shards]
        used_anywhere = self.world.max_on_device(used_here)
        doubtful = [
            place
            for place, shard in enumerate(shards)
            if not used_here[place] and shard.gradient() is not None
        ]
        if doubtful:
            answers = used_anywhere.tolist()
            for place in doubtful:
                if not answers[place]:
                    shards[place].clear_gradient()

    def clear_gradients(self) -> None:
        # An update has just waited for the device, and nothing has been saved or logged since.
        self.call_order.check_passes()
        super().clear_gradients()

    def discard_trial(self) -> None:
        super().discard_trial()
        self.call_order.forget_pattern()

    def _add_gradient_of_copy(self, shard: Shard, copy: nn.Parameter) -> None:
        if self.reducer.is_ordered:
            raise TrainerError(
                f"--deterministic cannot keep its promise with {self._names[shard]} under FSDP: "
                "the step uses it outside its block. Use --blocks none."
            )
        average_gradients([copy])
        assert copy.grad is not None
        piece, earlier = shard.select(copy.grad), shard.gradient()
        shard.set_gradient(piece.clone() if earlier is None else earlier + piece.to(earlier))
