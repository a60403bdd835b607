"""Call fused AdamW's kernel directly. For a small model, the way to it takes most of the update."""

from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def is_fused_adamw(optimizer: Any) -> bool:
    return type(optimizer) is torch.optim.AdamW and all(
        group["fused"] and not (group["amsgrad"] or group["maximize"])
        for group in optimizer.param_groups
    )


def is_plain_fused_adamw(optimizer: Any) -> bool:
    """Whether its `step` does nothing but call the kernel, once it has its state."""
    return (
        is_fused_adamw(optimizer)
        and all(isinstance(group["lr"], int | float) for group in optimizer.param_groups)
        and not _is_observed(optimizer)
    )


def step_fused_adamw(optimizer: Any, skips: torch.Tensor | None = None) -> bool:
    """Does what `optimizer.step()` would, or returns False if anything is out of the ordinary.

    Where `skips` holds 1.0, the device changes nothing.
    """
    if not is_plain_fused_adamw(optimizer):
        return False
    calls: list[Any] = []
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        states: list[Any] = [optimizer.state.get(weight) for weight in weights]
        if not all(states) or len({(weight.dtype, weight.device) for weight in weights}) > 1:
            return False
        calls += [(group, weights, states)] if weights else []

    increment: Any = 1 if skips is None else 1 - skips
    with torch.no_grad():
        for group, weights, states in calls:
            steps = [state["step"] for state in states]
            if skips is None:
                torch._foreach_add_(steps, increment)
            else:  # without `alpha`, torch would read the tensor as a number
                torch._foreach_add_(steps, increment, alpha=1)
            torch._fused_adamw_(
                weights,
                [weight.grad for weight in weights],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
                found_inf=skips,
            )
    return True


def _is_observed(optimizer: Any) -> bool:
    """By hooks, by the profiler, or by a `step` of its own other than a scheduler's."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
        or has_wrapped_step(optimizer)
    )


def has_wrapped_step(optimizer: Any) -> bool:
    """By other code than a scheduler's, which wraps the class's own function."""
    step = vars(optimizer).get("step")
    return step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step
