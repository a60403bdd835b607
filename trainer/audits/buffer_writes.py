"""The audit that a forward pass leaves the buffers alone, since it runs once a micro-batch."""

import torch
from torch import nn

from ..data.batching import WHOLE_BATCH, MicroBatch
from ..distributed.world import World
from ..errors import TrainerError
from ..messages import notice
from ..model.buffers import BATCH_NORMS, power_vectors_of
from ..model.passes import Pass
from ..torch_internals import unsaved_buffer_names


class BufferWriteAudit:
    """An observer of passes. Under --deterministic it refuses a write, and else it tells of it."""

    def __init__(self, model: nn.Module, world: World, is_deterministic: bool) -> None:
        self.world, self.is_deterministic = world, is_deterministic
        self._modules = {}
        for path, module in model.named_modules():
            # Spectral norm's vectors change only once a step, and BatchNorm has its own notice.
            has_own_notice = isinstance(module, BATCH_NORMS) and not is_deterministic
            if not (power_vectors_of(module) or has_own_notice):
                self._modules[path] = module
        self._is_looking = False
        self._before: dict[tuple[str, str], tuple[torch.Tensor, torch.Tensor]] | None = None
        self._changed: set[str] = set()
        self._has_noticed = False

    def before_pass(self, this_pass: Pass) -> None:
        self._is_looking = self.is_deterministic or (this_pass.is_split and not self._has_noticed)

    def before_micro_batch(self, micro: MicroBatch) -> None:
        self._compare()
        # Padding's writes are undone, and a pass over the whole batch is the same on every rank.
        if self._is_looking and micro.weight > 0 and micro.index != WHOLE_BATCH:
            self._before = {
                place: (buffer, buffer.detach().clone())
                for place, buffer in self._buffers().items()
            }

    def after_pass(self, this_pass: Pass) -> None:
        self._compare()
        changed, self._changed = self._changed, set()
        if self.is_deterministic and self.world.any_on_device([bool(changed)])[0]:
            raise TrainerError(
                f"--deterministic cannot keep its promise with the buffer "
                f"{min(self.world.union(changed))}: each rank changes it by its own micro-batches. "
                "For BatchNorm, use GroupNorm or put it in eval mode. Change any other buffer in "
                "a callback."
            )
        if changed:
            self._has_noticed = True
            notice(
                f"the forward pass changes the buffer {min(changed)}. That happens once for each "
                "micro-batch, and rank 0's result is kept, so it may depend on "
                "--micro_batch_size. To change it once a step, use a callback."
            )

    def _buffers(self) -> dict[tuple[str, str], torch.Tensor]:
        return {
            (path, name): buffer
            for path, module in self._modules.items()
            for name, buffer in module._buffers.items()
            if buffer is not None
        }

    def _compare(self) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        for (path, name), buffer in self._buffers().items():
            old_buffer, old_values = before.get((path, name), (None, None))
            if name in unsaved_buffer_names(self._modules[path]):
                # An unsaved buffer is mostly a cache, which grows by being replaced.
                counts = self.is_deterministic and buffer is old_buffer
            else:
                counts = True
            if counts and _differs(buffer, old_values):
                self._changed.add(f"{path}.{name}".lstrip("."))


def _differs(buffer: torch.Tensor, values: torch.Tensor | None) -> bool:
    """By value, as a write through `.data` leaves no other trace."""
    if values is None or (buffer.shape, buffer.dtype) != (values.shape, values.dtype):
        return True
    if buffer.layout != torch.strided:
        return False
    return not torch.allclose(buffer, values, rtol=0, atol=0, equal_nan=True)
