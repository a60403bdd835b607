"""Keep buffers, such as BatchNorm's statistics, safe from fillers, dropped steps and drift."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .errors import notify
from .world import World


class Buffers:
    def __init__(self, model: nn.Module, world: World) -> None:
        self.model, self.world = model, world
        self.is_filler = False
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self._remembered: list[torch.Tensor] = []
        self._has_warned = False
        for path, module in model.named_modules(remove_duplicate=False):
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, name, buffer.to(world.device))
                if name not in module._non_persistent_buffers_set:
                    self._places[f"{path}.{name}".lstrip(".")] = (module, name)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                module.register_forward_pre_hook(self._spare_statistics)
                module.register_forward_hook(self._restore_mode)

    def named(self) -> dict[str, torch.Tensor]:
        """The buffers that a state dict would hold."""
        return {path: getattr(module, name) for path, (module, name) in self._places.items()}

    def remember(self) -> None:
        self._remembered = [buffer.clone() for buffer in self.named().values()]

    def restore(self) -> None:
        for buffer, before in zip(self.named().values(), self._remembered, strict=True):
            buffer.copy_(before)

    def synchronize(self) -> None:
        """Take rank 0's, so that every rank evaluates the model that is saved."""
        if self._places and self.world.size > 1:
            buffers = list(self.named().values())
            dist._broadcast_coalesced(dist.group.WORLD, buffers, 2**28, 0)  # type: ignore[arg-type]

    def _spare_statistics(self, module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        module.was_training = module.training
        one_value = module.training and inputs[0].numel() == module.num_features
        if one_value and not self._has_warned:
            notify("Notice: BatchNorm got a single sample, so it used its running statistics.")
            self._has_warned = True
        module.training = module.training and not (self.is_filler or one_value)

    def _restore_mode(self, module: Any, inputs: Any, output: Any) -> None:
        module.training = module.was_training
