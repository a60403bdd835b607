"""Keep buffers, such as BatchNorm's statistics, safe from padding, skipped steps and drift.

A buffer may be set late, replaced or resized at any time, so each is looked up anew.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm

from ..data.batching import MicroBatch
from ..distributed.world import World
from ..messages import notice
from ..torch_internals import (
    SpectralNormParametrization,
    broadcast_from_rank_0,
    forward_hook_tables,
    unsaved_buffer_names,
)
from .attached import Hook
from .passes import Pass

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
Snapshot = dict[str, tuple[torch.Tensor, torch.Tensor]]
"""By name: the buffer itself, and a copy of its values."""
Layout = dict[str, tuple[torch.Size, torch.dtype]]


class Buffers:
    """The buffers that a state dict would hold. It observes every pass of every step."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self.world = world
        self._modules = dict(model.named_modules(remove_duplicate=False))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, name, buffer.to(world.device))
        self._remembered: Snapshot = {}
        self._before_padding: Snapshot | None = None
        self._power_vectors = [place for m in model.modules() for place in power_vectors_of(m)]
        self._vectors_before_pass: list[torch.Tensor] = []
        self._first_layout = self._shared_layout = self._layout()

    def named(self) -> dict[str, torch.Tensor]:
        named = {}
        for path, module in self._modules.items():
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in unsaved_buffer_names(module):
                    named[f"{path}.{name}" if path else name] = buffer
        return named

    def set(self, path: str, value: torch.Tensor | None) -> None:
        """Copy into a buffer where that fits, and else replace it, or make it."""
        owner, _, name = path.rpartition(".")
        module = self._modules[owner]
        old = module._buffers.get(name)
        if value is None or old is None:
            if name not in module._buffers and hasattr(module, name):
                delattr(module, name)
            new = None if value is None else value.to(self.world.device, copy=True)
            module.register_buffer(name, new)
        elif old.layout != torch.strided:
            module._buffers[name] = value.to(old.device, old.dtype).to_sparse(layout=old.layout)
        elif old.shape != value.shape or old.is_floating_point() != value.is_floating_point():
            module._buffers[name] = value.to(old.device, copy=True)
        else:
            old.detach().copy_(value)

    def changed_since_start(self) -> list[str]:
        """Those that are not there, or not in this shape, in a model that has just been built."""
        return sorted({name for name, _ in self._layout().items() ^ self._first_layout.items()})

    # Snapshots

    def remember(self) -> None:
        """Note what `restore` goes back to if an update is skipped."""
        self._remembered = self.snapshot()

    def restore(self) -> None:
        self.go_back_to(self._remembered)

    def snapshot(self) -> Snapshot:
        return {name: (buffer, buffer.detach().clone()) for name, buffer in self.named().items()}

    def go_back_to(self, snapshot: Snapshot) -> None:
        for buffer, values in snapshot.values():
            if buffer.layout != torch.strided:
                continue
            if buffer.shape == values.shape:
                buffer.data.copy_(values)
            else:
                buffer.data = values.clone()
        self._replace_all({name: buffer for name, (buffer, _) in snapshot.items()})

    # Passes

    def before_pass(self, this_pass: Pass) -> None:
        if self._power_vectors:
            self.note_power_vectors()

    def before_micro_batch(self, micro: MicroBatch) -> None:
        if self._before_padding is not None:
            self.go_back_to(self._before_padding)
        self._before_padding = self.snapshot() if micro.weight == 0 else None
        for place, before in zip(self._power_vectors, self._vectors_before_pass, strict=True):
            getattr(*place).data.copy_(before)

    def after_pass(self, this_pass: Pass) -> None:
        if self._before_padding is not None:
            self.go_back_to(self._before_padding)
        self._before_padding = None

    def note_power_vectors(self) -> None:
        """Spectral norm iterates in every forward pass, so each micro-batch starts from these."""
        self._vectors_before_pass = [getattr(*place).clone() for place in self._power_vectors]

    # Ranks

    def were_resized(self) -> bool:
        """Whether this rank's differ in name or shape from those that the ranks last shared."""
        return self._layout() != self._shared_layout

    def synchronize(self, were_resized: bool = False) -> None:
        """So that every rank evaluates the model that is saved. All ranks must call this."""
        if self.world.size == 1:
            return
        buffers = self.named()
        if were_resized:
            own = {name: buffer.detach().cpu() for name, buffer in buffers.items()}
            shared = self.world.on_main(lambda: own)
            self._replace_all({name: each.to(self.world.device) for name, each in shared.items()})
            self._shared_layout = self._layout()
        elif dense := [each.detach() for each in buffers.values() if each.layout == torch.strided]:
            broadcast_from_rank_0(dense)

    def _layout(self) -> Layout:
        return {name: (buffer.shape, buffer.dtype) for name, buffer in self.named().items()}

    def _replace_all(self, buffers: dict[str, torch.Tensor]) -> None:
        for path in self.named().keys() | buffers.keys():
            owner, _, name = path.rpartition(".")
            self._modules[owner]._buffers[name] = buffers.get(path)


def spare_batch_norm_statistics(model: nn.Module, is_padding: Callable[[], bool]) -> None:
    """Let BatchNorm use its running statistics for padding, and for a single sample."""
    was_training: dict[nn.Module, bool] = {}

    def before(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        was_training[module] = module.training
        is_one_sample = module.training and inputs[0].numel() == module.num_features
        if is_one_sample:
            notice("BatchNorm got a single sample, so it used its running statistics.", once=True)
        if is_one_sample or is_padding():
            module.training = False

    def after(module: nn.Module, inputs: object, output: object) -> None:
        module.training = was_training[module]

    for module in model.modules():
        if isinstance(module, BATCH_NORMS):
            module.register_forward_pre_hook(Hook(before))
            module.register_forward_hook(Hook(after))


def power_vectors_of(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """The buffers of either of torch's spectral norms."""
    if isinstance(module, SpectralNormParametrization):
        return [(module, name) for name in module._buffers]
    pre_hooks, _ = forward_hook_tables(module)
    hooks = [hook for hook in pre_hooks.values() if isinstance(hook, SpectralNorm)]
    return [(module, f"{hook.name}_{vector}") for hook in hooks for vector in "uv"]
