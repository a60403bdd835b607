"""A zero to add to the loss, which gives each of a unit's parameters a zero gradient.

The ranks must reduce the same gradients in the same order, whichever parameters each has used. The
zero's node is placed before the unit's own nodes, so it is the last of them to run backward. Used
or not, the unit's gradients then arrive in one fixed order.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ..torch_internals import local_tensor, set_backward_priority
from .usage import GradientUsage


def zero_with_gradients_for(
    parameters: Mapping[str, torch.Tensor], usage: GradientUsage, priority: int
) -> torch.Tensor:
    """`priority` is what `next_backward_priority` gave just before the unit ran."""
    zero = _ZeroGradients.apply(usage, list(parameters), *parameters.values())
    set_backward_priority(zero.grad_fn, priority)
    return zero


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, usage: GradientUsage, names: list[str], *parameters: Any) -> Any:
        zero = torch.zeros((), device=parameters[0].device)
        ctx.gradients = tuple(_zeros_like(parameter, zero) for parameter in parameters)
        usage.zeros.update(zip(names, ctx.gradients, strict=True))
        return zero.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return (None, None, *ctx.gradients)


def _zeros_like(parameter: Any, zero: torch.Tensor) -> torch.Tensor:
    """Without memory of its own. Under tensor parallelism, a gathered weight is still a DTensor."""
    local = local_tensor(parameter)
    zeros = zero.to(local.dtype).expand(local.shape)
    if local is parameter:
        return zeros
    layout = {"shape": parameter.shape, "stride": parameter.stride()}
    return type(parameter).from_local(zeros, parameter.device_mesh, parameter.placements, **layout)
