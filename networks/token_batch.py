"""Find where a batch's targets and examples are on the host, so that no step waits for its device.

A boolean mask would wait, as the size of what it selects is known only once the device is there.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_LAYOUT = ("targets", "position_ids")


class TokenBatch(dict):
    """On its way to the device, it leaves a host copy with the tensors that give its layout."""

    def to(self, device: torch.device | str) -> dict[str, Any]:
        moved: dict[str, Any] = {k: v.to(device, non_blocking=True) for k, v in self.items()}
        for name in _LAYOUT:
            if name in moved and self[name].is_cpu and not moved[name].is_inference():
                moved[name]._on_host = (moved[name]._version, self[name].numpy())
        return moved


def as_token_batch(collate: Callable[[Any], Any], samples: Any) -> Any:
    batch = collate(samples)
    is_plain = type(batch) is dict and all(map(torch.is_tensor, batch.values()))
    return TokenBatch(batch) if is_plain else batch


def on_host(tensor: torch.Tensor) -> np.ndarray:
    """This waits only for a tensor that was made or changed on the device."""
    version, values = getattr(tensor, "_on_host", (None, None))
    return values if values is not None and version == tensor._version else tensor.cpu().numpy()


def beside(tensor: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """`values` on that tensor's device."""
    host = torch.from_numpy(values)
    return (host.pin_memory() if tensor.is_cuda else host).to(tensor.device, non_blocking=True)


def target_places(targets: torch.Tensor) -> torch.Tensor:
    """The indices of those that are learnt, among all of them in one row."""
    return beside(targets, np.flatnonzero(on_host(targets) >= 0))


def present_targets(targets: torch.Tensor) -> torch.Tensor:
    """`targets[targets >= 0]`"""
    return targets.flatten().index_select(0, target_places(targets))


def by_position(values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """From a value for each present target to the shape of `targets`, with zeros for the others."""
    zeros = values.new_zeros(targets.numel())
    return zeros.index_copy(0, target_places(targets), values).view(targets.shape)
