"""Keep buffers, such as BatchNorm's statistics, safe from padding, dropped steps and drift.

A buffer may be set late, replaced or resized at any time, so each is looked up anew.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from ..distributed.world import World
from ..messages import notice
from .attached import Hook

_BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
Snapshot = dict[str, tuple[torch.Tensor, int, torch.Tensor]]
"""By name: the buffer, its count of in-place changes, and a copy."""


class Buffers:
    def __init__(self, model: nn.Module, world: World, is_synced: bool = False) -> None:
        """`is_synced`: BatchNorm sees all ranks' samples, and leaves out padding by itself."""
        self.model, self.world = model, world
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._before_step: Snapshot = {}
        self._kept: Snapshot = {}
        self._before_padding: Snapshot | None = None
        self._has_noticed: set[str] = set()
        self._steps_seen = 0
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, name, buffer.to(world.device))
            if isinstance(module, _BATCH_NORMS) and not (is_synced and world.size > 1):
                module.register_forward_pre_hook(Hook(self._spare_statistics))
                module.register_forward_hook(Hook(self._restore_mode))
        self._power_vectors = [vector for m in model.modules() for vector in _power_vectors(m)]
        self._vectors_before_pass: list[torch.Tensor] = []
        self._first_layout = self._shared_layout = self._layout()

    def named(self) -> dict[str, torch.Tensor]:
        """The buffers that a state dict would hold."""
        return {
            f"{path}.{name}" if path else name: buffer
            for path, module in self._modules.items()
            if module._buffers
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        }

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
        elif old.shape != value.shape or (old.is_floating_point() != value.is_floating_point()):
            module._buffers[name] = value.to(old.device, copy=True)
        else:
            old.detach().copy_(value)

    def changed_since_start(self) -> list[str]:
        """Those that are not there, or not in this shape, in a model that has just been built."""
        return sorted({name for name, _ in self._layout().items() ^ self._first_layout.items()})

    @property
    def is_padding(self) -> bool:
        """Whether the micro-batch in hand is one without weight, which must leave no trace."""
        return self._before_padding is not None

    @is_padding.setter
    def is_padding(self, is_padding: bool) -> None:
        self._undo_padding()
        self._before_padding = self._snapshot() if is_padding else None
        for (module, name), before in zip(
            self._power_vectors, self._vectors_before_pass, strict=False
        ):
            getattr(module, name).data.copy_(before)

    def begin_pass(self) -> None:
        """Spectral norm iterates in each forward pass, so each micro-batch starts from here."""
        self._undo_padding()
        self._vectors_before_pass = [getattr(*place).clone() for place in self._power_vectors]

    def remember(self) -> None:
        self._before_step = self._kept = self._snapshot()

    def keep(self) -> None:
        """After an update, which a later one that is dropped does not undo."""
        self._kept = self.snapshot()

    def restore(self) -> None:
        self.go_back_to(self._kept)

    def snapshot(self) -> Snapshot:
        self._undo_padding()
        return self._snapshot()

    def go_back_to(self, snapshot: Snapshot) -> None:
        self._before_padding = None
        for buffer, _, values in snapshot.values():
            if buffer.layout == torch.strided and buffer.shape == values.shape:
                buffer.data.copy_(values)
            elif buffer.layout == torch.strided:
                buffer.data = values.clone()
        self._put({name: buffer for name, (buffer, _, _) in snapshot.items()})

    def were_resized(self) -> bool:
        """Whether this rank's differ in name or shape from those that the ranks last shared."""
        self._undo_padding()
        return self.world.size > 1 and self._layout() != self._shared_layout

    def synchronize(self, were_resized: bool = False, is_split: bool = False) -> None:
        """Take rank 0's, so that every rank evaluates the model that is saved."""
        self._undo_padding()
        buffers = self.named()
        if is_split:
            self._notice_changes(buffers)
        if self.world.size == 1 or not (buffers or were_resized):
            return
        if were_resized:
            own = {name: buffer.detach().cpu() for name, buffer in buffers.items()}
            shared = self.world.on_main(lambda: own)
            self._put({name: buffer.to(self.world.device) for name, buffer in shared.items()})
            self._shared_layout = self._layout()
        elif dense := [b.detach() for b in buffers.values() if b.layout == torch.strided]:
            dist._broadcast_coalesced(dist.group.WORLD, dense, 2**28, 0)  # type: ignore[arg-type]

    def _layout(self) -> dict[str, Any]:
        return {name: (buffer.shape, buffer.dtype) for name, buffer in self.named().items()}

    def _snapshot(self) -> Snapshot:
        return {name: (b, b._version, b.detach().clone()) for name, b in self.named().items()}

    def _undo_padding(self) -> None:
        if self._before_padding is not None:
            self.go_back_to(self._before_padding)

    def _put(self, buffers: dict[str, torch.Tensor]) -> None:
        """Make these the model's, and no others."""
        for path in self.named().keys() | buffers.keys():
            owner, _, name = path.rpartition(".")
            self._modules[owner]._buffers[name] = buffers.get(path)

    def _notice_changes(self, buffers: dict[str, torch.Tensor]) -> None:
        self._steps_seen += 1
        for name, buffer in buffers.items() if "changes" not in self._has_noticed else ():
            before, version, values = self._before_step.get(name, (None, 0, None))
            module = self._modules[name.rpartition(".")[0]]
            is_statistic = isinstance(module, _BATCH_NORMS) or any(_power_vectors(module))
            has_changed = buffer is not before or buffer._version != version
            has_changed |= self._steps_seen <= 3 and _differs(buffer, values)  # which takes time
            if has_changed and not is_statistic:
                self._notice(
                    "changes",
                    f"the forward pass changes the buffer {name}. That happens once for each "
                    "micro-batch, and rank 0's result is kept, so it may depend on "
                    "--micro_batch_size. To change it once a step, use a callback.",
                )

    def _notice(self, kind: str, text: str) -> None:
        if kind not in self._has_noticed:
            notice(f"{text}")
            self._has_noticed.add(kind)

    def _spare_statistics(self, module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        module.was_training = module.training
        one_value = module.training and inputs[0].numel() == module.num_features
        if one_value:
            self._notice("one", "BatchNorm got a single sample, so it used its running statistics.")
        module.training = module.training and not (self.is_padding or one_value)

    def _restore_mode(self, module: Any, inputs: Any, output: Any) -> None:
        module.training = module.was_training


@contextmanager
def noting_changed_buffers(model: nn.Module, names: set[str]) -> Iterator[None]:
    """An unsaved buffer that is replaced does not count: that is how a cache grows."""
    owners = {k: m for k, m in model.named_modules() if m._buffers and not _power_vectors(m)}
    before = {
        (path, name): (buffer, buffer.detach().clone())
        for path, module in owners.items()
        for name, buffer in module._buffers.items()
        if buffer is not None
    }
    yield
    for path, module in owners.items():
        for name, buffer in module._buffers.items():
            old, values = before.get((path, name), (None, None))
            counts = buffer is old or name not in module._non_persistent_buffers_set
            if counts and buffer is not None and _differs(buffer, values):
                names.add(f"{path}.{name}".lstrip("."))


def _differs(buffer: torch.Tensor, values: torch.Tensor | None) -> bool:
    """By value, as a write through `.data` leaves no other trace."""
    if values is None or (buffer.shape, buffer.dtype) != (values.shape, values.dtype):
        return True
    is_dense = buffer.layout == torch.strided
    return is_dense and not torch.allclose(buffer, values, rtol=0, atol=0, equal_nan=True)


def _power_vectors(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """The buffers of either of torch's spectral norms."""
    if isinstance(module, _SpectralNorm):
        return [(module, name) for name in module._buffers]
    hooks = [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]
    return [(module, f"{hook.name}_{vector}") for hook in hooks for vector in "uv"]
