"""Where a parameter lives. Checkpoints and callbacks see every backend through this one class."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .config import TrainConfig
from .optimizers import hold_parameters, release_parameters
from .precision import DTYPES
from .world import World


class Shard:
    """This rank's piece of one parameter. Here the piece is the whole; backends subclass this."""

    def __init__(
        self, parameter: nn.Parameter, master: torch.Tensor | None, is_primary: bool
    ) -> None:
        self.parameter = parameter
        self.master = master
        """The fp32 tensor that the optimizer steps, or None if this rank has no part of it."""
        self.is_primary = is_primary
        """Whether this is the first of the ranks that hold this same piece."""
        self.shape = tuple(parameter.shape)
        self.dtype = parameter.dtype if master is None else master.dtype

    @property
    def is_trained_here(self) -> bool:
        return self.parameter.requires_grad and self.master is not None

    def piece(self, like_master: torch.Tensor) -> torch.Tensor:
        """The part of the master, its gradient or its optimizer state that is this parameter's."""
        return like_master

    def weight(self) -> torch.Tensor:
        """This rank's piece of the weight. After writing to it, publish the weights."""
        if self.master is None:
            return torch.empty(0, dtype=self.dtype)
        return self.piece(self.master.detach())

    def assemble(self, piece: torch.Tensor) -> torch.Tensor:
        """The whole tensor, from every rank's piece. All ranks must call this together."""
        return piece

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's piece of a whole tensor."""
        return whole

    def gradient(self) -> torch.Tensor:
        """Hand the gradient to the master. An unused parameter's is zero."""
        master, gradient = self.master, self.parameter.grad
        assert master is not None
        if gradient is None:
            gradient = master.grad = torch.zeros_like(master)
        elif master is not self.parameter:
            gradient = master.grad = self._local(gradient).to(master)
        return gradient

    def clear_gradient(self) -> None:
        assert self.master is not None
        self.parameter.grad = self.master.grad = None

    def publish(self) -> None:
        self.parameter.data.copy_(self.weight())

    def _local(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def replicate(
    model: nn.Module, optimizer: torch.optim.Optimizer, config: TrainConfig, world: World
) -> dict[str, Shard]:
    """Give each rank the whole model, with rank 0's weights."""
    held = release_parameters(optimizer, model)
    take_initial_weights(model.parameters(), world)
    shards = {}
    for name, parameter in model.named_parameters():
        master = parameter
        if config.half_weights and parameter.requires_grad:
            master = nn.Parameter(parameter.data)
            parameter.data = parameter.data.to(DTYPES[config.precision])
        shards[name] = Shard(parameter, master, world.is_main)
    model.to(world.device)  # lets a recurrent layer flatten its weights
    hold_masters(optimizer, held, shards)
    return shards


def hold_masters(
    optimizer: torch.optim.Optimizer, held: list[list[str]], shards: dict[str, Shard]
) -> None:
    masters = {name: shard.master for name, shard in shards.items() if shard.master is not None}
    hold_parameters(optimizer, held, masters)


def take_initial_weights(parameters: Iterable[nn.Parameter], world: World) -> None:
    """Move parameters to the device with rank 0's values, also where they were built empty."""
    for parameter in parameters:
        if parameter.is_meta:
            real = torch.empty_like(parameter, device=world.device)
            torch.utils.swap_tensors(parameter, nn.Parameter(real, parameter.requires_grad))
        parameter.data = parameter.data.to(world.device).contiguous()
        if world.size > 1:
            dist.broadcast(parameter.data, src=0)


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules built in here have parameters without memory. Their buffers are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:  # a tied weight, which must stay the same object
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    handle = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        yield
    finally:
        handle.remove()


def norm_over_ranks(shards: list[Shard], gradients: list[torch.Tensor], world: World) -> float:
    """The global norm, counting each piece once."""
    own = [gradient for shard, gradient in zip(shards, gradients, strict=True) if shard.is_primary]
    # With offload, the pieces are on two devices.
    norms = [norm.to(own[0].device) for norm in torch._foreach_norm(own)] if own else []
    squares = torch.stack(norms).double().square().sum().item() if own else 0.0
    return world.sum([squares])[0] ** 0.5


class StepModule(nn.Module):
    """What an engine wraps in place of the model: its forward pass is a whole step.

    So a step gets the plain module, and may call it twice, call any method, or read a weight.
    """

    def __init__(self, *parts: nn.Module) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()

    @staticmethod
    def call(wrapped: Callable[..., Any], work: Callable[[], Any]) -> Any:
        """Run `work` inside the engine, keeping its result from the engine's hooks."""
        results = []
        wrapped(lambda: results.append(work()))
        return results[0]
