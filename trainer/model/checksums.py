"""Tell whether a weight has changed, or differs between ranks, without keeping a copy of it."""

from collections.abc import Mapping

import torch

from ..distributed.world import Group, World
from ..errors import TrainerError
from ..torch_internals import local_tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_values(weight: torch.Tensor) -> bool:
    """Whether it is a weight that training could change, unlike an index or an empty one."""
    return (weight.is_floating_point() or weight.is_complex()) and weight.numel() > 0


def checksum(weight: torch.Tensor) -> torch.Tensor:
    """A vector of integers, on the device, that nearly any write to the weight changes.

    The sums of each column's bits notice the smallest change. The sums of each row's values notice
    what those miss: changed signs, and rows that have changed places.
    """
    values = local_tensor(weight).detach()
    if values.is_complex():
        values = torch.view_as_real(values)
    integer = _INTEGERS[values.element_size()]
    if values.numel() == 0:
        return values.new_empty(0, dtype=integer)
    matrix = values.reshape(len(values) if values.ndim else 1, -1)
    columns = matrix.view(integer).sum(0, dtype=integer)
    if values.element_size() == 1:  # torch cannot add 8-bit floats.
        return columns
    return torch.cat([columns, matrix.sum(1, dtype=matrix.dtype).view(integer)])


def checksums(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: checksum(weight) for name, weight in weights.items() if has_values(weight)}


def changed(before: Mapping[str, torch.Tensor], after: Mapping[str, torch.Tensor]) -> set[str]:
    """The names whose checksums differ. This waits for the device."""
    return {name for name in before if not torch.equal(before[name], after.get(name, before[name]))}


def refuse_different_weights(
    weights: Mapping[str, torch.Tensor], world: World, group: Group = None
) -> None:
    """For those that every rank holds whole. They may differ by rounding, so norms are compared."""
    own = {name: _norm(weight) for name, weight in weights.items() if has_values(weight)}
    first, *others = world.all_gather(own, group)
    for name, norm in first.items():
        if any(abs(other.get(name, norm) - norm) > 1e-4 * norm for other in others):
            raise TrainerError(
                f"The ranks hold different values of {name}. A callback that writes to a weight "
                "must write the same on every rank, not only where `is_main`. A forward pass must "
                "write in every step from the first on, or else leave that to a callback."
            )


def _norm(weight: torch.Tensor) -> float:
    dtype = torch.float32 if weight.element_size() == 2 else None
    return torch.linalg.vector_norm(local_tensor(weight).detach(), dtype=dtype).item()
