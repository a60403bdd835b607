"""Call fused AdamW's kernel directly. For a small model, the way to it takes most of the update."""

from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def step_fused_adamw(optimizer: Any) -> bool:
    """Does what `optimizer.step()` would, or returns False if anything is out of the ordinary."""
    if type(optimizer) is not torch.optim.AdamW or _is_observed(optimizer):
        return False
    calls: list[Any] = []
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        states: list[Any] = [optimizer.state.get(weight) for weight in weights]
        is_plain = group["fused"] and not (group["amsgrad"] or group["maximize"])
        if not (is_plain and type(group["lr"]) is float and all(states)):
            return False
        if len({(weight.dtype, weight.device) for weight in weights}) > 1:
            return False
        calls += [(group, weights, states)] if weights else []

    with torch.no_grad():
        for group, weights, states in calls:
            steps = [state["step"] for state in states]
            torch._foreach_add_(steps, 1)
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
            )
    return True


def _is_observed(optimizer: Any) -> bool:
    """By hooks, by the profiler, or by a `step` of its own other than a scheduler's."""
    own_step = vars(optimizer).get("step")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
        or (own_step and not getattr(own_step, "_wrapped_by_lr_sched", False))
    )
