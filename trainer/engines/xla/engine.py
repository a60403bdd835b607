"""SPMD: one process runs the plain program, and XLA's compiler spreads it over the devices.

The engine only says how the weights and the batches are sharded, and where one graph ends.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from ...config import TrainConfig
from ...distributed.groups import launched_ranks
from ...errors import TrainerError
from ...messages import notice
from ...model.layout import Splitting
from ...model.shards import Shard, sparse_parameters
from ...model.structure import sharing_memory
from ...torch_internals import register_gradient_hooks_again, tree_map_only
from ..base import Engine
from .batch_norm import correct_running_variances
from .device import start_xla

_AXIS = "shard"


class XLAEngine(Engine):
    is_single_process = True
    allows_fused_optimizers = False

    @classmethod
    def pick_device(cls) -> torch.device:
        return start_xla()

    @classmethod
    def check_settings(cls, config: TrainConfig, splitting: Splitting) -> None:
        if launched_ranks() > 1:
            raise TrainerError(
                f"The xla backend is one process on one machine, but it was launched on "
                f"{launched_ranks()} ranks. Leave out NPROC: it uses all of the machine's devices."
            )
        refusals = [
            ("--compile", config.compile, "XLA compiles every step already"),
            ("--activation_checkpointing", config.activation_checkpointing, "XLA would undo it"),
            ("--deterministic", config.deterministic, "XLA chooses the order of its sums"),
            ("--precision fp16", config.precision == "fp16", "a TPU computes in bf16"),
            ("--half_weights", config.half_weights, "it keeps no fp32 masters"),
            ("--fp8", config.fp8, "those kernels are for NVIDIA's GPUs"),
            ("--micro_batch_size auto", config.micro_batch_size == "auto", "XLA hides its memory"),
            ("--profile_steps", config.profile_steps, "torch's profiler does not see the devices"),
        ]
        for flag, is_given, reason in refusals:
            if is_given:
                raise TrainerError(f"The xla backend has no {flag}, as {reason}. Leave it out.")

    def place_model(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        _refuse_what_xla_lacks(model)
        correct_running_variances(model)
        _move_in_place(model, self.world.device)
        notice(f"XLA shards the model and each micro-batch over {self._count} devices.")
        return {name: _SpmdShard(p, self._shard_weight) for name, p in model.named_parameters()}

    def place_batch(self, batch: Any) -> Any:
        """XLA fills up a number of rows that the devices do not divide, and ignores those rows."""
        placed = super().place_batch(batch)
        # A mapping of another class than dict, such as a tokenizer's, would be taken for a leaf.
        fields = dict(placed) if isinstance(placed, Mapping) else placed
        tree_map_only(torch.Tensor, self._shard_rows, fields)
        return placed

    def backward_micro_batch(self, compute_loss: Callable[[], torch.Tensor], is_last: bool) -> None:
        super().backward_micro_batch(compute_loss, is_last)
        _end_graph()

    def copy_masters_to_model(self) -> None:
        """The update has ended, and the optimizer has stepped the model's own weights."""
        _end_graph()

    def _shard_rows(self, tensor: torch.Tensor) -> None:
        if tensor.ndim and tensor.numel():
            self._shard(tensor, dim=0)

    def _shard_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        """Along the first dimension that the devices divide. Without one, each holds all of it."""
        dims = [dim for dim, size in enumerate(tensor.shape) if size and size % self._count == 0]
        if dims:
            self._shard(tensor, dims[0])
        return tensor

    def _shard(self, tensor: torch.Tensor, dim: int) -> None:
        from torch_xla.distributed.spmd import mark_sharding

        mark_sharding(
            tensor, self._mesh, tuple(_AXIS if n == dim else None for n in range(tensor.ndim))
        )

    @cached_property
    def _count(self) -> int:
        from torch_xla.runtime import global_runtime_device_count

        return global_runtime_device_count()

    @cached_property
    def _mesh(self) -> Any:
        from torch_xla.distributed.spmd import Mesh

        return Mesh(np.arange(self._count), (self._count,), (_AXIS,))


class _SpmdShard(Shard):
    """To Python the parameter is whole, although each device holds only a part of it."""

    def __init__(
        self, parameter: nn.Parameter, shard_weight: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        super().__init__(parameter, parameter, is_primary=True)
        self._shard_weight = shard_weight
        shard_weight(parameter)

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        return self._shard_weight(whole.to(self.parameter.device, copy=True))

    def write(self, whole: torch.Tensor) -> None:
        with torch.no_grad():
            self.parameter.copy_(self.select(whole))


def _move_in_place(model: nn.Module, device: torch.device) -> None:
    """A plain `to` makes new parameters, which unties them and leaves the optimizer's behind."""
    attributes = {parameter: dict(vars(parameter)) for parameter in model.parameters()}
    was_swapping = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to(device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(was_swapping)
    for parameter, own in attributes.items():
        vars(parameter).update(own)
        register_gradient_hooks_again(parameter)


def _end_graph() -> None:
    """Run what has been traced. A graph that went on growing would be compiled again and again."""
    import torch_xla

    torch_xla.sync()


def _refuse_what_xla_lacks(model: nn.Module) -> None:
    parameters = dict(model.named_parameters())
    problems = {
        "has sparse gradients": sparse_parameters(model),
        "shares its memory with another parameter": [a for a, _ in sharing_memory(parameters)],
        "holds no real numbers": [n for n, p in parameters.items() if not p.is_floating_point()],
    }
    for problem, names in problems.items():
        if names:
            raise TrainerError(f"{names[0]} {problem}, which the xla backend cannot train with.")
