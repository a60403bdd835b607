"""Where a parameter lives. All that is above the engines sees every backend through this class."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..config import TrainConfig
from ..distributed.world import Group, World
from .precision import DTYPES


class Shard:
    """This rank's piece of one parameter. Here the piece is the whole; backends subclass this."""

    is_piece = False
    """Whether the master is only a part of the parameter."""
    is_whole_in_model = True
    """Whether the model has all of the parameter while it is not running."""
    is_on_every_rank = True
    """False in a pipeline, where only some stages have it."""

    def __init__(self, parameter: nn.Parameter, master: nn.Parameter, is_primary: bool) -> None:
        self.parameter = self.built = parameter
        """What the model holds, and what `build_model` made. An engine may have replaced it."""
        self.master = master
        """The fp32 tensor that the optimizer steps. Often it is the parameter itself."""
        self.whole = master
        """What the model holds inside `whole_weights`."""
        self.is_primary = is_primary
        """Whether this is the first of the ranks that hold this same piece."""
        self.shape = tuple(parameter.shape)
        self.owners: list[tuple[nn.Module, str]] = []
        """The modules that hold it, each with its name there. A tied weight has several."""
        self.was_trainable = parameter.requires_grad
        """Whether it has asked for a gradient at any time in the run."""

    @property
    def dtype(self) -> torch.dtype:
        return self.master.dtype

    @property
    def is_replicated(self) -> bool:
        """Whether every rank's model holds all of the parameter at all times."""
        return self.is_whole_in_model and self.is_on_every_rank

    def weight(self) -> torch.Tensor:
        """This rank's piece of the weight. To change a weight, use `whole_weights`."""
        return self.master.detach()

    def assemble(self, piece: torch.Tensor) -> torch.Tensor:
        """The whole tensor, from every rank's piece. All ranks must call this together."""
        return piece

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's piece of a whole tensor."""
        return whole

    def gradient(self) -> torch.Tensor | None:
        """This rank's piece of the gradient, or None if the step has not used the parameter."""
        return self.parameter.grad

    def set_gradient(self, piece: torch.Tensor | None) -> None:
        self.parameter.grad = None if piece is None else piece.to(self.parameter.dtype)

    def clear_gradient(self) -> None:
        self.parameter.grad = self.master.grad = None

    def model_copy(self) -> torch.Tensor | None:
        """The master's twin that the model computes with, where that is another tensor."""
        return None if self.master is self.parameter else self.parameter.data

    def copy_master_to_model(self) -> None:
        if self.was_trainable and (copy := self.model_copy()) is not None:
            copy.copy_(self.master.detach())

    def follow_model(self) -> None:
        """Let the master take in what was done to the model's parameter."""
        if self.parameter.requires_grad and not self.was_trainable:
            self.unfreeze()
        if self.is_whole_in_model and (copy := self.model_copy()) is not None:
            master = self.master.detach()
            if copy.data_ptr() != master.data_ptr():
                copy = copy.to(master.device)
                # Only elements that differ are taken, so that the others keep their precision.
                torch.where(copy != master.to(copy.dtype), copy, master, out=master)

    def unfreeze(self) -> None:
        """Make ready to train a parameter that was frozen until now."""
        self.was_trainable = True
        if self.master is not self.parameter:
            self.master.requires_grad_(True)
            if self.master.dtype in (torch.bfloat16, torch.float16):
                self.master.data = self.master.data.float()

    def write(self, whole: torch.Tensor) -> None:
        """Set the weight, in the master and in the model. Every rank passes the same tensor."""
        self.weight().copy_(self.select(whole))
        if self.is_whole_in_model:
            self.parameter.data.copy_(whole)
        elif (copy := self.model_copy()) is not None:
            copy.copy_(self.weight())


def replicated_shard(parameter: nn.Parameter, config: TrainConfig, world: World) -> Shard:
    """Of a parameter that every rank holds and steps whole."""
    master = parameter
    if config.half_weights and parameter.is_floating_point():
        master = nn.Parameter(parameter.data, parameter.requires_grad)
        parameter.data = parameter.data.to(DTYPES[config.precision])
    return Shard(parameter, master, world.is_main)


def replicate(model: nn.Module, config: TrainConfig, world: World) -> dict[str, Shard]:
    """Give each rank the whole model, with rank 0's weights."""
    take_initial_weights(model.parameters(), world)
    shards = {name: replicated_shard(p, config, world) for name, p in model.named_parameters()}
    # The weights are there already, but this lets a recurrent layer flatten them.
    model.to(world.device)
    return shards


def note_owners(model: nn.Module, shards: dict[str, Shard]) -> None:
    by_identity = {id(shard.parameter): shard for shard in shards.values()}
    for shard in shards.values():
        shard.owners.clear()
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                by_identity[id(parameter)].owners.append((module, name))


def average_gradients(parameters: Iterable[nn.Parameter], group: Group = None) -> None:
    """Over the ranks, one at a time: for the few parameters that an engine cannot manage."""
    ranks = dist.get_world_size(group)
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad.div_(ranks), group=group)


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
        # A tied weight is registered twice, and must stay the same object.
        if parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    handle = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        yield
    finally:
        handle.remove()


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


def sparse_parameters(model: nn.Module) -> list[str]:
    """The names of those whose gradients are sparse."""
    sparse = {
        id(parameter)
        for module in model.modules()
        if getattr(module, "sparse", False) is True
        for parameter in module.parameters(recurse=False)
    }
    return [name for name, parameter in model.named_parameters() if id(parameter) in sparse]


def odd_types(model: nn.Module) -> set[str]:
    """The parameters that are complex, or of another type than most of the trained ones."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.is_floating_point():
            sizes[parameter.dtype] += parameter.numel()
    usual = max(sizes, key=sizes.__getitem__, default=torch.float32)
    return {
        name
        for name, p in model.named_parameters()
        if p.is_complex() or (p.is_floating_point() and p.dtype != usual and p.dtype.itemsize > 2)
    }
