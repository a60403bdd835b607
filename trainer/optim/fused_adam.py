"""The step of torch's fused Adam and AdamW, with the clipping and the skipping in its kernel.

`optimizer.step()` with GradScaler's attributes gives the same bits. But its way to the kernel
takes a tenth of a small model's whole training step, so the kernel is called from here.
"""

import torch
from torch.optim import Optimizer

from ..torch_internals import fused_adam_kernel, fused_adamw_kernel


@torch.no_grad()
def step_fused_adam(optimizer: Optimizer, divisor: torch.Tensor | None, skip: torch.Tensor) -> None:
    """Divide the gradients by `divisor` and step. Where `skip` is 1, nothing changes.

    All of the optimizer's parameters must have one type and one device.
    """
    is_applied = 1 - skip
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            continue
        states = [optimizer.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
            elif state["exp_avg"].stride() != weight.stride():
                # The kernel ignores strides, and a user's code has given the weight other ones.
                for kind in ("exp_avg", "exp_avg_sq"):
                    state[kind] = torch.empty_like(weight).copy_(state[kind])

        steps = [state["step"] for state in states]
        # Without `alpha`, torch would read the tensor as a number, and so wait for the device.
        torch._foreach_add_(steps, is_applied, alpha=1)
        rate = group["lr"]
        kernel = fused_adamw_kernel if group["decoupled_weight_decay"] else fused_adam_kernel
        kernel(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=rate if torch.is_tensor(rate) and rate.device == skip.device else float(rate),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
            grad_scale=divisor,
            found_inf=skip,
        )
