"""FSDP2: parameters, gradients and optimizer state are sharded block by block."""

import dataclasses
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from .allocator import release_large_tensors
from .base import Trainer
from .blocks import BlockOrder, outside_blocks, path_matches
from .errors import TrainerError
from .layout import require_divisor
from .optimizers import release_parameters, require_elementwise
from .precision import DTYPES
from .shards import Shard, StepModule, hold_masters, norm_over_ranks, take_initial_weights
from .world import World, join, launched_ranks

_STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}


class FSDPTrainer(Trainer):
    backend = "fsdp"

    def _join(self) -> World:
        config, split = self.config, self.config.tensor_parallel
        if config.offload == "optimizer":
            raise TrainerError(
                "FSDP offloads the optimizer only with the parameters: use --offload parameters."
            )
        if split > 1 and not self._overrides("tensor_parallel_plan"):
            raise TrainerError(
                f"{type(self).__name__} defines no tensor_parallel_plan, so its layers cannot be "
                "split. The nearest layout that works is --tensor_parallel 1."
            )
        require_divisor("tensor_parallel", split, {"ranks": launched_ranks()})
        world = join(config.timeout)
        release_large_tensors(world.device)
        data_size = world.size // split
        shard_size = data_size if config.shard_size is None else config.shard_size
        if shard_size == "node":
            if len(set(world.all_gather(world.local_size))) > 1:
                raise TrainerError("--shard_size node needs the same NPROC on every node.")
            shard_size = max(1, world.local_size // split)
        require_divisor("shard_size", shard_size, {"data-parallel ranks": data_size})
        self._mesh = init_device_mesh(
            world.device.type,
            (data_size // shard_size, shard_size, split),
            mesh_dim_names=("replicate", "shard", "tensor"),
        )
        for group in self._mesh.get_all_groups():
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=config.timeout), group)
        data_rank, tensor_rank = divmod(world.rank, split)
        return dataclasses.replace(
            world, data_rank=data_rank, data_size=data_size, tensor_rank=tensor_rank
        )

    def _shards_model(self) -> bool:
        return True

    def _wrap(self, blocks: list[nn.Module]) -> dict[str, Shard]:
        require_elementwise(self.optimizer, "FSDP")
        held = release_parameters(self.optimizer, self.model)
        styles = self._tensor_styles()
        self._root = cast(Any, StepModule(self.model))
        unit: Any
        # One block at a time, so that no device ever holds the whole model.
        for unit in [*blocks, self._root]:
            own = outside_blocks(unit, blocks if unit is self._root else [])
            take_initial_weights(own, self.world)
            del own  # or the whole tensors would outlive their sharding
            for module in unit.modules():
                if style := styles.pop(module, None):
                    parallelize_module(module, self._mesh["tensor"], style(), src_data_rank=None)
            fully_shard(unit, **self._options(unit))
        self._root.set_reduce_scatter_unused_params(True)
        with torch.no_grad():
            self._with_weights(lambda: None)  # FSDP may move its shards in the first forward pass

        shards = {
            name: _MeshShard(parameter, self.world)
            if isinstance(parameter, DTensor)
            else Shard(parameter, parameter, self.world.is_main)
            for name, parameter in self.model.named_parameters()
        }
        hold_masters(self.optimizer, held, shards)
        self._block_order = BlockOrder(blocks, self.world)
        return shards

    def _options(self, unit: nn.Module) -> dict[str, Any]:
        config, mesh = self.config, self._mesh
        options: dict[str, Any] = {
            "mesh": mesh["replicate", "shard"] if mesh.size(0) > 1 else mesh["shard"],
            # The root's parameters are needed again as soon as the backward pass begins.
            "reshard_after_forward": config.reshard_after_forward and unit is not self._root,
            # FSDP cannot shard a scalar, such as a temperature. `_update` averages its gradient.
            "ignored_params": {parameter for parameter in unit.parameters() if parameter.ndim == 0},
        }
        if config.half_weights:
            options["mp_policy"] = MixedPrecisionPolicy(
                DTYPES[config.precision], reduce_dtype=torch.float32, cast_forward_inputs=False
            )
        if config.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.device.type != "cpu")
        return options

    def _tensor_styles(self) -> dict[nn.Module, Any]:
        split = self.config.tensor_parallel
        styles = {}
        for pattern, style in self.tensor_parallel_plan(self.model).items() if split > 1 else ():
            layers = [m for path, m in self.model.named_modules() if path_matches(path, pattern)]
            if style not in _STYLES or not layers or not all(type(m) is nn.Linear for m in layers):
                raise TrainerError(
                    f'Cannot split {pattern} as "{style}": a plan names nn.Linear layers, as '
                    "colwise or rowwise. The nearest layout that works is --tensor_parallel 1."
                )
            for layer in layers:
                features = layer.weight.shape[0 if style == "colwise" else 1]
                counts = {f"features of {pattern}": features, "ranks": self.world.size}
                require_divisor("tensor_parallel", split, counts)
                styles[layer] = _STYLES[style]
        return styles

    def _forward_backward(self, compute_loss: Callable[[], torch.Tensor], is_last: bool) -> None:
        loss = self._root(compute_loss)
        self._block_order.end_forward()
        loss.backward()

    def _update(self, allowed: bool) -> float:
        for shard in self.trained_shards:
            if not shard.shape:
                dist.all_reduce(shard.gradient().div_(self.world.size))
        return super()._update(allowed)

    def _gradient_norm(self, gradients: list[torch.Tensor]) -> float:
        return norm_over_ranks(self.trained_shards, gradients, self.world)

    def _publish_weights(self) -> None:
        """The shards are the masters: FSDP halves the weights as it gathers them."""

    def _count_votes(self) -> list[bool]:
        self._block_order.is_first_step = False
        return [total > 0 for total in self._block_order.sum_and_check(self._votes())]

    def _with_weights(self, work: Callable[[], Any]) -> Any:
        result = StepModule.call(self._root, partial(super()._with_weights, work))
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        return result


class _MeshShard(Shard):
    """The optimizer steps the local tensor inside the DTensor, which works on any mix of meshes."""

    def __init__(self, parameter: Any, world: World) -> None:
        self.mesh: DeviceMesh = parameter.device_mesh
        self.placements, self.device = parameter.placements, world.device
        copies_elsewhere = [
            self.mesh.get_local_rank(axis)
            for axis, placement in enumerate(self.placements)
            if placement.is_replicate()
        ]
        if "tensor" not in (self.mesh.mesh_dim_names or ()):
            copies_elsewhere.append(world.tensor_rank)
        master = nn.Parameter(parameter._local_tensor.detach(), parameter.requires_grad)
        super().__init__(parameter, master, is_primary=not any(copies_elsewhere))

    def assemble(self, piece: torch.Tensor) -> torch.Tensor:
        shape, stride = self.parameter.shape, self.parameter.stride()
        local = piece.to(self.device)
        return DTensor.from_local(
            local, self.mesh, self.placements, shape=shape, stride=stride
        ).full_tensor()

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        return distribute_tensor(whole, self.mesh, self.placements, src_data_rank=None).to_local()

    def _local(self, gradient: Any) -> torch.Tensor:
        return gradient._local_tensor
