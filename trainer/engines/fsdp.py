"""FSDP2: parameters, gradients and optimizer state are sharded block by block."""

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ..config import TrainConfig
from ..distributed.groups import new_groups_with, own_subgroup
from ..distributed.sequence_split import SequenceSplit
from ..distributed.world import World
from ..errors import TrainerError
from ..model.attached import Hook, replace_forward, wrapper_of
from ..model.containers import tensors_in
from ..model.layout import Splitting
from ..model.precision import DTYPES
from ..model.shards import Shard, StepModule, average_gradients, odd_types, take_initial_weights
from ..torch_internals import (
    call_also_after_an_error,
    forward_hook_tables,
    local_tensor,
    state_dict_hook_tables,
)
from .allocator import release_large_tensors
from .base import Reducer, T
from .ordered import OrderedReducer, OrderedReduceScatter
from .sharded import ShardedEngine, Unit
from .tensor_parallel import TensorSplit


class FSDPEngine(ShardedEngine):
    shards_model = True

    @classmethod
    def check_settings(cls, config: TrainConfig, splitting: Splitting) -> None:
        if config.offload == "optimizer":
            raise TrainerError(
                "FSDP offloads the optimizer only with the parameters: use --offload parameters."
            )
        if config.tensor_parallel > 1 and not splitting.tensor_parallel_plan:
            raise TrainerError(
                f"{splitting.task_name} defines no tensor_parallel_plan, so its layers cannot be "
                "split. The nearest layout that works is --tensor_parallel 1."
            )
        if config.context_parallel > 1 and not splitting.split_sequences:
            raise TrainerError(
                f"{splitting.task_name} defines no split_sequences, so its sequences cannot be "
                "split. The nearest layout that works is --context_parallel 1."
            )

    def __init__(
        self, config: TrainConfig, world: World, reducer: Reducer, splitting: Splitting
    ) -> None:
        super().__init__(config, world, reducer, splitting)
        release_large_tensors(world.device)
        # To FSDP, ranks that split a sequence are like any others whose gradients it averages.
        mesh = world.mesh
        shape = (mesh.size("replicate"), mesh.size("shard", "context"), mesh.size("tensor"))
        with new_groups_with(config.timeout):
            self._mesh = _device_mesh(world.device.type, shape, config.timeout, dist.group.WORLD)
        self._ordered_sums: list[OrderedReduceScatter] = []
        self._sequence_split: SequenceSplit | None = None

    def place_model(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        built = dict(model.named_parameters())
        # FSDP can shard neither a scalar, such as a temperature, nor nothing, nor a mix of types.
        unshardable = {name for name, p in built.items() if p.ndim == 0 or p.numel() == 0}
        self.unmanaged = odd_types(model) | unshardable
        units = self.make_units(model, blocks, self.unmanaged)
        self._split_model(model)
        ignored = [parameter for name, parameter in built.items() if name in self.unmanaged]
        take_initial_weights(ignored, self.world)
        self._root = cast(Any, StepModule(model))
        self._gathered: dict[str, tuple[nn.Parameter, torch.Tensor]] = {}
        """What FSDP puts in each parameter's place as it runs, with its own memory."""
        for unit in units[:-1]:
            unit.stays_gathered = not self.config.reshard_after_forward
        if len(blocks) > 1:
            # The backward pass begins with the last block, which would be gathered again at once.
            units[-2].stays_gathered = True
        # One block at a time, so that no device ever holds the whole model.
        self._modules: list[Any] = [*blocks, self._root]
        for module, unit in zip(self._modules, units, strict=True):
            take_initial_weights(unit.parameters().values(), self.world)
            if self.tensor_split:
                self.tensor_split.apply_inside(module)
            if module is self._root:
                # The root's parameters are needed again as soon as the backward pass begins.
                fully_shard(module, ignored_params=set(ignored), **self._options(reshards=False))
            else:
                self._shard_block(module, unit, set(ignored))
            for name in unit.places:
                built[name].data = built[name].data.new_empty(0)
        self._initialize_fsdp(model)

        shards = {
            name: Shard(parameter, parameter, self.world.is_main)
            if name in self.unmanaged
            else _MeshShard(name, parameter, built[name], self.world)
            for name, parameter in model.named_parameters()
        }
        for number, block in enumerate(blocks, 1):
            block.register_forward_pre_hook(Hook(self.enter_block, number), prepend=True)
            block.register_forward_hook(Hook(self.leave_block), always_call=True)
        self.watch_blocks(blocks, shards)
        if isinstance(self.reducer, OrderedReducer):
            self._reduce_in_order(self.reducer, shards)
        return shards

    def backward_micro_batch(self, compute_loss: Callable[[], torch.Tensor], is_last: bool) -> None:
        root = self.units[-1]
        loss = self._root(partial(self._in_own_memory, root, self.root_forward, compute_loss))
        self.reducer.backward(loss, is_last)
        if any(parameter.grad is not None for parameter, _ in self._gathered.values()):
            # FSDP has left one of them unreduced.
            raise self.usage.repeated_gradient("FSDP", self.latest_name)
        for name, shard in self.shards.items():
            if shard.built is not shard.parameter and shard.built.grad is not None:
                raise TrainerError(
                    f"The step uses {name} through a reference from before FSDP replaced it. Look "
                    "it up on its module each time, or use ddp_train.py."
                )
        # A frozen block that needed no backward pass is still gathered.
        self._reshard()

    def take_reduced_gradients(self) -> None:
        if self._sequence_split and not self._sequence_split.was_used:
            raise TrainerError(
                "The step has split no sequence, so every rank of --context_parallel would do all "
                "of the work. Its loss must come through split.own_part and split.join, which a "
                "direct call of a Hugging Face model does not. See Long sequences in the manual."
            )
        if not self.reducer.is_ordered:
            unmanaged = [s.parameter for name, s in self.shards.items() if name in self.unmanaged]
            average_gradients(parameter for parameter in unmanaged if parameter.requires_grad)
            return
        for ordered_sum in self._ordered_sums:
            ordered_sum.total = None
        if self.world.size == 1:
            # FSDP has added these up by itself, and may have kept a -0.0 where a sum gives 0.0.
            for shard in self.shards.values():
                if (gradient := shard.gradient()) is not None:
                    gradient += 0.0

    def call_model(self, work: Callable[[], T]) -> T:
        inside = partial(self._in_own_memory, self.units[-1], self.root_call, work)
        result = StepModule.call(self._root, inside)
        self._reshard()
        return result

    def _initialize_fsdp(self, model: nn.Module) -> None:
        """FSDP finishes its set-up in the first forward pass, and may move its shards then."""
        tables = [table for module in model.modules() for table in state_dict_hook_tables(module)]
        keys_before = {key for table in tables for key in table}
        with torch.no_grad():
            self.call_model(lambda: None)
        # A copy of the model must not get FSDP's hooks.
        for table in tables:
            for key, hook in table.items():
                if key not in keys_before or "fsdp" in getattr(hook, "__module__", ""):
                    table[key] = Hook(hook)

    def _reduce_in_order(self, reducer: OrderedReducer, shards: dict[str, Shard]) -> None:
        for module, unit in zip(self._modules, self.units, strict=True):
            parameters = [shards[name].parameter for name in unit.places]
            self._ordered_sums.append(OrderedReduceScatter(reducer, parameters))
            module.set_custom_reduce_scatter(self._ordered_sums[-1])
            module.set_force_sum_reduction_for_comms(True)
            module.set_gradient_divide_factor(1.0)

    def _shard_block(self, block: nn.Module, unit: Unit, ignored: set[nn.Parameter]) -> None:
        forward = block.forward
        inside = partial(self._in_own_memory, unit, self.run_unit, unit, forward)
        replace_forward(block, lambda *a, **k: (forward if self.is_bypassed() else inside)(*a, **k))
        plain_class, own_names = type(block), set(vars(block))
        tables = forward_hook_tables(block)
        # The user's own hooks run on the gathered copies too.
        for table in tables:
            for key, hook in table.items():
                table[key] = wrapper_of(hook, partial(self._run_hook, unit, hook))
        # FSDP must see each tensor that the block returns, in whatever container.
        block.register_forward_hook(
            Hook(lambda _, __, output: (_Hidden(output), tensors_in(output)))
        )
        others = {key for table in tables for key in table}
        fully_shard(
            block, ignored_params=ignored, **self._options(reshards=not unit.stays_gathered)
        )
        for table in tables:
            for key in table.keys() - others:
                table[key] = Hook(self._unless_bypassed, table[key])
        # After an error that is caught, one rank would otherwise keep the block gathered, and
        # leave the others waiting in its next gather.
        for key in tables[1].keys() - others:
            call_also_after_an_error(block, key)
        block.register_forward_hook(Hook(lambda _, __, output: output[0].value))
        added = {*vars(block).keys() - own_names, "__deepcopy__"}
        vars(block)["__deepcopy__"] = partial(_plain_copy, block, plain_class, added)

    def _run_hook(self, unit: Unit, hook: Callable[..., Any], *args: Any) -> Any:
        with self.showing_to_audit(unit.parameters() if self.is_in_training_forward else {}):
            return hook(*args)

    def _unless_bypassed(self, hook: Callable[..., Any], *args: Any) -> Any:
        return None if self.is_bypassed() else hook(*args)

    def _in_own_memory(
        self, unit: Unit, work: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """FSDP gathers into the same memory each time, so a weight must not stay moved out of it.

        On a GPU, torch's recurrent layers move theirs into one buffer for cuDNN.
        """
        gathered = unit.parameters()
        if any(p is self.shards[name].parameter for name, p in gathered.items() if self.shards):
            # FSDP took the block's backward pass as done.
            raise self.usage.repeated_gradient("FSDP", self.latest_name)
        self._move_back(gathered)
        asked = {name: parameter.requires_grad for name, parameter in gathered.items()}
        result = work(*args, **kwargs)
        self._move_back(gathered)
        for name, parameter in gathered.items():
            # The forward pass may have frozen or unfrozen the gathered copy.
            if parameter.requires_grad != asked[name]:
                self.shards[name].parameter.requires_grad_(parameter.requires_grad)
        return result

    def _move_back(self, gathered: dict[str, nn.Parameter]) -> None:
        for name, parameter in gathered.items():
            if not isinstance(parameter, DTensor):
                _, memory = self._gathered.setdefault(name, (parameter, parameter.data))
                if parameter.data_ptr() != memory.data_ptr():
                    parameter.data = memory

    def _reshard(self) -> None:
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _options(self, reshards: bool) -> dict[str, Any]:
        config, mesh = self.config, self._mesh
        options: dict[str, Any] = {
            "mesh": mesh["replicate", "shard"] if mesh.size(0) > 1 else mesh["shard"],
            "reshard_after_forward": reshards,
        }
        if config.half_weights:
            options["mp_policy"] = MixedPrecisionPolicy(
                DTYPES[config.precision], reduce_dtype=torch.float32, cast_forward_inputs=False
            )
        if config.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.world.device.type != "cpu")
        return options

    def _split_model(self, model: nn.Module) -> None:
        """Along the mesh's axes whose ranks run the same micro-batches."""
        mesh, splitting = self.world.mesh, self.splitting
        if splitting.tensor_parallel_plan and mesh.size("tensor") > 1:
            plan = splitting.tensor_parallel_plan(model)
            self.tensor_split = TensorSplit(model, plan, self._mesh["tensor"])
            self.splits.append(self.tensor_split)
        if splitting.split_sequences and mesh.size("context") > 1:
            with new_groups_with(self.config.timeout):
                group = own_subgroup(mesh.lanes("context"), dist.group.WORLD)
            self._sequence_split = SequenceSplit(group)
            self.splits.append(self._sequence_split)
            splitting.split_sequences(model, self._sequence_split)


def _plain_copy(block: nn.Module, plain_class: Any, added: set[str], memo: dict[int, Any]) -> Any:
    """FSDP refuses to copy a block, but a teacher or an average of the model needs to."""
    twin = memo[id(block)] = plain_class.__new__(plain_class)
    own = {name: value for name, value in vars(block).items() if name not in added}
    vars(twin).update(copy.deepcopy(own, memo))
    return twin


class _Hidden:
    """Keeps a block's output from FSDP, which would rebuild it."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _MeshShard(Shard):
    """The optimizer steps the local tensor inside the DTensor, which works on any mix of meshes."""

    is_piece, is_whole_in_model = True, False

    def __init__(self, name: str, parameter: Any, built: nn.Parameter, world: World) -> None:
        self.mesh: DeviceMesh = parameter.device_mesh
        self.placements, self.device = parameter.placements, world.device
        copies_elsewhere = [
            self.mesh.get_local_rank(axis)
            for axis, placement in enumerate(self.placements)
            if placement.is_replicate()
        ]
        if "tensor" not in (self.mesh.mesh_dim_names or ()):
            copies_elsewhere.append(world.mesh.index("tensor"))
        master = nn.Parameter(local_tensor(parameter).detach(), parameter.requires_grad)
        super().__init__(parameter, master, is_primary=not any(copies_elsewhere))
        self.name = name
        self.built = self.whole = built

    def assemble(self, piece: torch.Tensor) -> torch.Tensor:
        shape, stride = self.parameter.shape, self.parameter.stride()
        local = piece.to(self.device)
        return DTensor.from_local(
            local, self.mesh, self.placements, shape=shape, stride=stride
        ).full_tensor()

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        return distribute_tensor(whole, self.mesh, self.placements, src_data_rank=None).to_local()

    def gradient(self) -> torch.Tensor | None:
        return None if self.parameter.grad is None else local_tensor(self.parameter.grad)

    def set_gradient(self, piece: torch.Tensor | None) -> None:
        gradient: Any = None if piece is None else torch.empty_like(self.parameter)
        if piece is not None:
            local_tensor(gradient).copy_(piece)
        self.parameter.grad = gradient

    def model_copy(self) -> None:
        """The shard is the master: FSDP halves the weights as it gathers them."""

    def follow_model(self) -> None:
        local = local_tensor(self.parameter).data
        if local.data_ptr() != self.master.data_ptr():
            # torch 2.9 pads an uneven shard into new memory at each `load_state_dict` or `to`.
            self.master.data = local.copy_(self.master.data)
        super().follow_model()

    def unfreeze(self) -> None:
        if self.dtype.itemsize == 2:
            raise TrainerError(
                f"{self.name} was frozen in build_model, so with --half_weights FSDP keeps no "
                "master of it. Leave it trainable there, and freeze it in a callback's on_start."
            )
        super().unfreeze()


@lru_cache(maxsize=1)
def _device_mesh(
    device_type: str, shape: tuple[int, ...], timeout: float, default_group: object
) -> DeviceMesh:
    """A sweep's runs share one, as each new mesh would leave threads and sockets behind."""
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard", "tensor"))
