"""Muon (Jordan et al. 2024) for the hidden matrices, and AdamW for all else, as one optimizer."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw

_QUINTIC = (3.4445, -4.775, 2.0315)
"""The iteration's coefficients, which bring singular values near 1 in few steps."""


def hidden_matrices(model: Any) -> set[nn.Parameter]:
    """All matrices but the embeddings and the output layer, which is the last linear one."""
    outer: list[nn.Module] = [
        m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
    ]
    named = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    outer += [named] if named else [m for m in model.modules() if isinstance(m, nn.Linear)][-1:]
    matrices = {p for p in model.parameters() if p.ndim == 2 and p.is_floating_point()}
    return matrices - {parameter for module in outer for parameter in module.parameters()}


class MuonWithAdamW(torch.optim.Optimizer):
    """A group with `use_muon` takes Muon's step, scaled to the size of AdamW's: one rate serves.

    torch's own Muon always iterates in bf16, which turns the backends' last bits into whole steps.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        ns_in_bf16: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not all(0 <= each < 1 for each in (momentum, *betas)):
            raise ValueError("momentum and betas must be from 0 to below 1")
        for_muon = {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps}
        for_muon |= {"ns_in_bf16": ns_in_bf16, "use_muon": False}
        shared = {"lr": lr, "weight_decay": weight_decay}
        super().__init__(params, {**shared, **for_muon, "betas": tuple(betas), "eps": eps})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            step_weight = self._step_muon if group["use_muon"] else self._step_adamw
            for weight in group["params"]:
                if weight.grad is not None:
                    step_weight(weight, self.state[weight], group)

    def _step_muon(self, weight: Any, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        average = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
        direction = weight.grad.lerp(average, group["momentum"]) if group["nesterov"] else average
        direction = direction.bfloat16() if group["ns_in_bf16"] else direction
        size = 0.2 * math.sqrt(max(weight.shape))  # Liu et al. 2025
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(orthogonalized(direction, group["ns_steps"]), alpha=group["lr"] * size)

    def _step_adamw(self, weight: Any, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state["step"] = torch.tensor(0.0)
            state["exp_avg"], state["exp_avg_sq"] = (
                torch.zeros_like(weight),
                torch.zeros_like(weight),
            )
        adamw(
            [weight],
            [weight.grad],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("lr", "weight_decay", "eps")},
        )


def orthogonalized(matrix: torch.Tensor, steps: int) -> torch.Tensor:
    """By Newton-Schulz iteration, on the side with the smaller Gram matrix."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T, steps).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(steps):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix
