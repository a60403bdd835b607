"""Every private name of DeepSpeed that the library uses, in one place.

pyproject.toml bounds DeepSpeed's version because of this file. Before you raise the bound, run
the whole test suite.
"""

import itertools
import logging
import math
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...distributed.world import World
from ...errors import require_extra
from ...model.shards import Shard
from ...torch_internals import users_of_storage


def import_deepspeed(world: World) -> ModuleType:
    require_extra("deepspeed")
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    for name, value in (("RANK", world.rank), ("WORLD_SIZE", world.size), ("LOCAL_RANK", 0)):
        os.environ.setdefault(name, str(value))
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # Or on a CPU, start-up would probe the compiler and build an op for minutes. A killed build
    # leaves a lock that hangs later runs.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    # These warnings are about DeepSpeed's calls, which a user cannot change.
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    return deepspeed


def initialize(
    deepspeed: ModuleType, module: nn.Module, own: nn.Module, settings: dict[str, Any]
) -> Any:
    """ZeRO partitions what an optimizer holds, so it is given one, which is never stepped."""
    unused = torch.optim.SGD([p for p in own.parameters() if p.requires_grad])
    engine = deepspeed.initialize(model=module, optimizer=unused, config=settings)[0]
    if engine.zero_optimization_stage() in (1, 2):
        zero = engine.optimizer
        master, weights = zero.single_partition_of_fp32_groups[0], _own_partition(zero)
        if (master.dtype, master.device) == (weights.dtype, weights.device):
            # The master shares the weights' memory, which saves a copy.
            master.data = weights
            zero._link_all_hp_params()
    return engine


class FlatShard(Shard):
    """The master is the elements of the flattened parameter from `start` on."""

    is_piece = True

    def __init__(
        self,
        parameter: Any,
        shape: tuple[int, ...],
        master: torch.Tensor,
        start: int,
        world: World,
        is_primary: bool = True,
    ) -> None:
        super().__init__(parameter, nn.Parameter(master, parameter.requires_grad), is_primary)
        self.shape, self.start, self.size, self.device = shape, start, master.numel(), world.device
        # A parameter that changed its type would lose the engine's hooks.
        is_half = parameter.dtype in (torch.bfloat16, torch.float16)
        self.whole = nn.Parameter(torch.empty(0, device=world.device)) if is_half else parameter

    def assemble(self, piece: torch.Tensor) -> torch.Tensor:
        whole = torch.zeros(math.prod(self.shape), dtype=piece.dtype, device=self.device)
        if self.is_primary:
            whole[self.start : self.start + self.size] = piece
        dist.all_reduce(whole)
        return whole.view(self.shape)

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.reshape(-1)[self.start : self.start + self.size]

    def gradient(self) -> torch.Tensor | None:
        return self.master.grad

    def set_gradient(self, piece: torch.Tensor | None) -> None:
        self.master.grad = None if piece is None else piece.to(self.master)


class WholeInModelShard(FlatShard):
    """ZeRO-1 and 2 keep every parameter whole, as a view of one flat buffer."""

    offset = 0
    """Where the master begins in this rank's partition."""

    def __init__(self, parameter: nn.Parameter, *args: Any) -> None:
        super().__init__(parameter, *args)
        self._memory = parameter.data

    def model_copy(self) -> torch.Tensor:
        return self.select(self._memory)

    @property
    def has_moved(self) -> bool:
        return self.parameter.data_ptr() != self._memory.data_ptr()

    def users_of_buffer(self) -> int:
        return users_of_storage(self._memory)

    def follow_model(self) -> None:
        if self.has_moved:
            # Through `.data = ...`, or by a recurrent layer that flattens its weights.
            self.parameter.data = self._memory.copy_(self.parameter.data)
        super().follow_model()

    def write(self, whole: torch.Tensor) -> None:
        super().write(whole)
        self._memory.copy_(whole)


class PartitionedShard(FlatShard):
    """ZeRO-3 leaves a parameter empty while its unit is not running."""

    is_whole_in_model = False

    def model_copy(self) -> torch.Tensor | None:
        copy = self.parameter.ds_tensor.data[: self.size]  # type: ignore[attr-defined]
        return None if copy.data_ptr() == self.master.data_ptr() else copy


class AbsentShard(FlatShard):
    """Of a parameter that belongs to another pipeline stage."""

    is_whole_in_model = False

    def __init__(self, parameter: nn.Parameter, shape: tuple[int, ...], world: World) -> None:
        super().__init__(parameter, shape, parameter.data.new_empty(0), 0, world, False)

    def model_copy(self) -> None:
        return None


def locate(
    engine: Any, parameter: Any, shape: tuple[int, ...], world: World, is_primary: bool = True
) -> Shard | None:
    """This rank's part of a parameter, or None if ZeRO does not partition it."""
    zero, stage, size = engine.optimizer, engine.zero_optimization_stage(), math.prod(shape)
    if stage == 3:
        master, share = parameter.ds_tensor.data, parameter.ds_tensor.numel()
        if parameter.requires_grad:
            group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            master = zero.fp32_partitioned_groups_flat[group].data[offset:]
        start = min(size, share * world.rank)
        return PartitionedShard(parameter, shape, master[: min(share, size - start)], start, world)
    if stage == 0 or not parameter.requires_grad:
        return None
    # By address, which holds in whatever order and with whatever padding ZeRO has laid them out.
    partition = _own_partition(zero)
    first = (parameter.data_ptr() - partition.data_ptr()) // parameter.element_size()
    offset, end = (min(max(0, place), len(partition)) for place in (first, first + size))
    master = zero.single_partition_of_fp32_groups[0].data[offset:end]
    start = offset - first if end > offset else 0
    shard = WholeInModelShard(parameter, shape, master, start, world, is_primary)
    shard.offset = offset
    return shard


def reduced_gradients(engine: Any) -> Callable[[Any], torch.Tensor]:
    """From a shard to its piece of the gradient. The pieces are good until `forget_gradients`."""
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    parts: dict[int, torch.Tensor] = {}
    if stage in (1, 2) and not zero.cpu_offload:
        tensors = zero.averaged_gradients[0]
        offsets = itertools.accumulate((tensor.numel() for tensor in tensors), initial=0)
        parts = dict(zip(offsets, tensors, strict=False))
    elif stage in (1, 2):
        zero._wait_for_offload_copies()

    def piece(shard: Any) -> torch.Tensor:
        if not shard.size:
            return torch.empty_like(shard.master)
        if stage == 0:
            gradient, shard.parameter.grad = shard.parameter.grad, None
        elif stage == 3:
            gradient = zero._get_fp32_grad_state_partition(shard.parameter, False)[0]
        elif zero.cpu_offload:
            gradient = zero.single_partition_of_fp32_groups[0].grad[shard.offset :]
        else:
            gradient = parts[shard.offset]
        return gradient.reshape(-1)[: shard.size]

    return piece


def forget_gradients(engine: Any) -> None:
    """What ZeRO's own step does to be ready for the next backward pass."""
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 3:
        zero._pre_step()
        zero._overflow_clean_up(1.0)
    elif stage > 0:
        zero.micro_step_id = -1
        zero.zero_grad()
        zero._release_preflattened_grad_buffers()
        zero.averaged_gradients[0] = None
        if zero.cpu_offload:
            zero._offload_accumulated_param_ids = set()
            zero._offload_partition_only_param_ids = set()
            zero._offload_unpublished_param_ids = set()
            zero.reset_cpu_buffers()
        else:
            zero.all_grad_tensors[0] = None


def gather_updated_weights(engine: Any) -> None:
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer.update_lp_params()
    elif engine.zero_optimization_stage() == 3:
        engine.optimizer.invalidate_secondary_tensor()


def let_gathers_wait_for_writes(engine: Any) -> None:
    """Order ZeRO-3's next gathers behind all that has been queued on the device so far.

    ZeRO-3 gathers on a stream of its own. DeepSpeed's own step makes that safe, but we do not call
    it. Without this wait, a pass could run on weights from before an update or a callback's write.
    """
    if engine.zero_optimization_stage() != 3:
        return
    stream = engine.optimizer.parameter_offload._DeepSpeedZeRoOffload__allgather_stream
    if stream is not None:  # A CPU has none.
        stream.wait_stream(torch.get_device_module(engine.device).current_stream())


def release_parameters(engine: Any) -> None:
    """ZeRO-3 may have left some gathered, which an update would make stale."""
    if engine.zero_optimization_stage() == 3:
        engine.optimizer._partition_all_parameters()


def _own_partition(zero: Any) -> torch.Tensor:
    rank = dist.get_rank(zero.real_dp_process_group[0])
    return zero.parallel_partitioned_bit16_groups[0][rank].data


def forget_call_order(engine: Any) -> None:
    """ZeRO-3 prefetches by the order of the last pass's calls, which an evaluation breaks."""
    if engine.zero_optimization_stage() == 3:
        engine.optimizer._partition_all_parameters()
        coordinator = engine.optimizer._get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()


def take_over_pipeline(engine: Any, reduce_tied: Callable[[], None]) -> None:
    """End the schedule before the update, which the trainer may still want to drop."""
    from deepspeed.runtime.pipe import schedule

    engine._INSTRUCTION_MAP = {
        **engine._INSTRUCTION_MAP,
        schedule.ReduceTiedGrads: lambda engine: reduce_tied(),
        schedule.OptimizerStep: lambda engine: None,
    }
