"""Tensor parallelism: split the layers that a task's plan names over a group of ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from ..distributed.mesh import require_divisor
from ..errors import TrainerError
from ..model.blocks import path_matches

_STYLES: dict[str, Any] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    # For a norm that all heads share: each rank applies it to its own, and the gradients are added.
    "headwise": partial(SequenceParallel, use_local_output=True),
}


class TensorSplit:
    flag = "--tensor_parallel"
    rule = (
        "A colwise layer's output may reach nothing but a rowwise layer. The code in between must "
        "treat each feature or head by itself, and take their number from the tensor's shape. A "
        "mean or a norm over all of them cannot be split."
    )

    def __init__(self, model: nn.Module, plan: Mapping[str, str], mesh: DeviceMesh) -> None:
        self._mesh, self.group = mesh, mesh.get_group()
        self._styles: dict[nn.Module, str] = {}
        self._done: set[nn.Module] = set()
        modules = dict(model.named_modules())
        for pattern, style in plan.items():
            layers = _layers_matching(pattern, modules)
            self._check(pattern, style, layers)
            self._styles |= dict.fromkeys(layers, style)
        self._paths = {module: path for path, module in modules.items()}

    def apply_inside(self, module: nn.Module) -> None:
        """Split its layers, once they have their weights. Calling it again changes nothing."""
        for layer in module.modules():
            if layer in self._styles and layer not in self._done:
                style = _STYLES[self._styles[layer]]()
                trained = {name: p.requires_grad for name, p in layer.named_parameters()}
                parallelize_module(layer, self._mesh, style, src_data_rank=None)
                for name, parameter in layer.named_parameters():  # torch may have unfrozen them.
                    parameter.requires_grad_(trained[name])
                self._done.add(layer)

    def layers(self, style: str) -> dict[str, nn.Module]:
        """By their paths."""
        return {self._paths[layer]: layer for layer, own in self._styles.items() if own == style}

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Inside, the code between the layers sees all features. It works without gradients."""
        with ExitStack() as hooks:
            for layer in self.layers("colwise").values():
                hooks.enter_context(layer.register_forward_hook(self._join_output))
            for layer in self.layers("rowwise").values():
                hooks.enter_context(layer.register_forward_pre_hook(self._cut_input, prepend=True))
            yield

    @contextmanager
    def showing_outputs(self, show: Callable[[str, torch.Tensor], None]) -> Iterator[None]:
        def hook(path: str, layer: nn.Module, inputs: object, output: torch.Tensor) -> None:
            show(f"the output of {path}", output)

        with ExitStack() as hooks:
            for path, layer in self.layers("rowwise").items():
                hooks.enter_context(layer.register_forward_hook(partial(hook, path)))
            yield

    def _join_output(self, layer: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
        parts = [output.new_empty(output.shape) for _ in range(self._mesh.size())]
        dist.all_gather(parts, output.contiguous(), group=self.group)
        return torch.cat(parts, -1)

    def _cut_input(self, layer: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return inputs[0].chunk(self._mesh.size(), -1)[self._mesh.get_local_rank()].contiguous()

    def _check(self, pattern: str, style: str, layers: list[Any]) -> None:
        if style == "headwise" and layers:
            return
        are_linear = all(type(layer) is nn.Linear for layer in layers)
        if style not in _STYLES or not layers or not are_linear:
            raise TrainerError(
                f'Cannot split {pattern} as "{style}": a plan names nn.Linear layers, as '
                "colwise or rowwise. The nearest layout that works is --tensor_parallel 1."
            )
        for layer in layers:
            features = layer.weight.shape[0 if style == "colwise" else 1]
            counts = {f"features of {pattern}": features, "ranks": dist.get_world_size()}
            require_divisor("tensor_parallel", self._mesh.size(), counts)


def _layers_matching(pattern: str, modules: dict[str, nn.Module]) -> list[nn.Module]:
    if pattern in modules:
        return [modules[pattern]]
    return [module for path, module in modules.items() if path_matches(path, pattern)]
