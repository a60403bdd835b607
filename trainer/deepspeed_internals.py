"""Every private name of DeepSpeed that the library uses, in one place.

pyproject.toml bounds DeepSpeed's version because of this file. Before you raise the bound, run
tests/test_same_step.py, test_resume.py, test_bad_steps.py and test_model_parallel.py.
"""

import logging
import math
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from .errors import require_extra
from .shards import Shard
from .world import World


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
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # its calls, not ours
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    return deepspeed


class FlatShard(Shard):
    """Elements `start` to `start + size` of a flattened parameter, at `offset` in a flat master."""

    def __init__(
        self,
        parameter: Any,
        shape: tuple[int, ...],
        master: torch.Tensor | None,
        place: tuple[int, int, int],
        is_primary: bool,
        world: World,
    ) -> None:
        super().__init__(parameter, master, is_primary)
        self.shape, self.device = shape, world.device
        self.start, self.size, self.offset = place

    def piece(self, like_master: torch.Tensor) -> torch.Tensor:
        return like_master.view(-1)[self.offset : self.offset + self.size]

    def assemble(self, piece: torch.Tensor) -> torch.Tensor:
        whole = torch.zeros(math.prod(self.shape), dtype=self.dtype, device=self.device)
        if self.is_primary:
            whole[self.start : self.start + self.size] = piece
        dist.all_reduce(whole)
        return whole.view(self.shape)

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.reshape(-1)[self.start : self.start + self.size]


def locate(
    engine: Any, parameter: Any, shape: tuple[int, ...], world: World, is_first_copy: bool = True
) -> Shard:
    """Find the part of a parameter that the engine keeps on this rank."""
    zero, stage, size = engine.optimizer, engine.zero_optimization_stage(), math.prod(shape)
    if stage == 3:
        share = parameter.ds_tensor.numel()
        start = min(size, share * world.rank)
        master, offset = parameter.ds_tensor, 0
        if parameter.requires_grad:
            group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            master = zero.fp32_partitioned_groups_flat[group]
        return FlatShard(
            parameter, shape, master, (start, min(share, size - start), offset), True, world
        )
    if stage == 0 or not parameter.requires_grad:
        is_primary = is_first_copy and world.data_rank == 0
        if world.size == world.data_size:
            return Shard(parameter, parameter, is_primary)
        return FlatShard(parameter, shape, parameter, (0, size, 0), is_primary, world)
    group = next(i for i, held in enumerate(zero.bit16_groups) if any(p is parameter for p in held))
    place = (0, 0, 0)
    if (mapping := parameter._hp_mapping) is not None:
        fragment = mapping.lp_fragment_address
        place = (fragment.start, fragment.numel, mapping.hp_fragment_address.start)
    master = zero.single_partition_of_fp32_groups[group]
    return FlatShard(parameter, shape, master, place, is_first_copy, world)


def inner_optimizer(engine: Any) -> torch.optim.Optimizer:
    return engine.optimizer.optimizer if engine.zero_optimization() else engine.optimizer


def step_zero(engine: Any, step: Callable[[], None], loss_scale: float, allowed: bool) -> float:
    """Let ZeRO unscale, clip and step. It drops a step whose norm is not finite, by itself."""
    zero = engine.optimizer
    infinite = torch.tensor(math.inf, device=engine.device)
    if not allowed:  # take that same way out, which clears everything that was accumulated
        zero.scaled_global_norm = lambda: infinite  # stages 1 and 2
        zero._get_norm_groups = lambda: [infinite]  # stage 3
    zero.loss_scaler.cur_scale = loss_scale
    step()
    zero.loss_scaler.cur_scale = 1.0
    if not allowed:
        del zero.scaled_global_norm, zero._get_norm_groups
    return math.inf if zero.overflow else float(zero._global_grad_norm)


def publish_weights(engine: Any) -> None:
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 3:
        zero._partition_all_parameters()
        for group in range(len(zero.fp16_groups)):
            zero._reassign_or_swap_out_partitioned_parameters(group)
        if zero.persistent_parameters:
            zero.persistent_parameters[0].all_gather(zero.persistent_parameters)
    elif stage > 0:
        zero.update_lp_params()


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


def step_pipeline(engine: Any) -> None:
    engine._exec_optimizer_step()


def count_once(parameter: Any) -> None:
    """Leave this copy of a tied weight out of the gradient norm."""
    parameter.ds_pipe_replicated = True
