"""A model's repeated blocks: the units that are sharded, recomputed and compiled one by one."""

import math
import re
from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..errors import TrainerError
from ..messages import notice
from .attached import replace_forward
from .compiling import compile_function


def path_matches(path: str, pattern: str) -> bool:
    """`*` stands for one part of a module's path."""
    return re.fullmatch(re.escape(pattern).replace(r"\*", "[^.]*"), path) is not None


def find_blocks(model: nn.Module, names: list[str]) -> list[nn.Module]:
    """The named modules, or else the outermost repeated ones. ["none"] asks for no blocks."""
    if names == ["none"]:
        return []
    chosen = set() if names else _repeated(model)
    for name in names:
        found = {
            module
            for path, module in model.named_modules()
            if path and (type(module).__name__ == name or path_matches(path, name))
        }
        if not found:
            classes = ", ".join(sorted({type(module).__name__ for module in model.modules()}))
            raise TrainerError(f"--blocks {name} matches no module. The classes are: {classes}.")
        chosen |= found
    inner = {part for block in chosen for part in block.modules() if part is not block}
    # A tied weight must stay in one unit with all its users, and that unit is the whole model.
    owners = _count_owners(model)
    return [
        module
        for module in model.modules()
        if module in chosen - inner
        and all(owners[parameter] == count for parameter, count in _count_owners(module).items())
    ]


def _repeated(model: nn.Module) -> set[nn.Module]:
    repeated: set[nn.Module] = set()
    for container in model.modules():
        if isinstance(container, nn.ModuleList | nn.Sequential):
            composite = [
                child
                for child in container.children()
                if type(child).forward is not nn.Module.forward
                and any(list(part.parameters()) for part in child.children())
            ]
            counts = Counter(map(type, composite))
            repeated.update(child for child in composite if counts[type(child)] > 1)
    return repeated


def _count_owners(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def outside_blocks(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Parameter]:
    inside = {parameter for block in blocks for parameter in block.parameters()}
    return [parameter for parameter in model.parameters() if parameter not in inside]


def compile_blocks(
    model: nn.Module,
    blocks: list[nn.Module],
    backend: str,
    mode: str | None = None,
    dynamic: bool | None = None,
) -> None:
    for module in blocks or [model]:
        replace_forward(module, compile_function(module.forward, backend, mode, dynamic))


def checkpoint_activations(model: nn.Module, blocks: list[nn.Module], share: float) -> None:
    """The first blocks are recomputed, as the backward pass frees the last ones' memory first."""
    if not blocks:
        notice("the model has no repeated blocks, so it is recomputed whole. See --blocks.")
    # Rounding comes first, or 0.28 of 25 blocks would be a little more than 7.
    count = max(1, math.ceil(round(share * len(blocks), 6)))
    for module in blocks[:count] or [model]:
        replace_forward(module, partial(_recomputed, module, module.forward))


def _recomputed(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # torch finds the devices whose generators it must replay among the positional arguments only.
    return checkpoint(
        lambda named, *positional: forward(*positional, **named),
        kwargs,
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _BuffersUnchanged(module)),
    )


class _BuffersUnchanged:
    """The second pass works on copies, or BatchNorm would count each batch twice.

    A class, because a gradient penalty enters it again.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __enter__(self) -> None:
        self._originals = [(m, dict(m._buffers)) for m in self.module.modules() if m._buffers]
        for part, buffers in self._originals:
            part._buffers.update({name: b.clone() for name, b in buffers.items() if b is not None})

    def __exit__(self, *_: object) -> None:
        for part, buffers in self._originals:
            part._buffers.update(buffers)
