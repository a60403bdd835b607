"""The optimizers and schedulers of generated programs.

A large eps keeps them well conditioned: a gradient that is only rounding must not become a step.
"""

from functools import partial
from typing import Any

import torch
from torch import optim
from torch.optim import lr_scheduler


class Lars(optim.SGD):
    """Scales each gradient by norms of the whole tensor."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p.grad.mul_(0.3 * p.norm() / (p.grad.norm() + 0.1))
        super().step()


class Anchored(optim.Optimizer):
    """Keeps state in its groups, and from its constructor."""

    def __init__(self, groups: Any) -> None:
        super().__init__(groups, {"lr": 0.05, "weight_decay": 0.0, "calls": 0})

    def add_param_group(self, group: dict[str, Any]) -> None:
        super().add_param_group(group)
        for p in group["params"]:
            self.state[p]["origin"] = p.detach().clone()

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            group["calls"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                origin = self.state[p].setdefault("origin", p.clone())
                p.sub_((p.grad + p - origin) * group["lr"] / group["calls"] ** 0.5)


class Elementwise(Anchored):
    elementwise = True


_ADAPTIVE: Any = {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.1}
OPTIMIZERS: dict[str | None, Any] = {
    None: partial(optim.SGD, lr=0.05, momentum=0.5, weight_decay=0.1),
    "nesterov": partial(optim.SGD, lr=0.03, momentum=0.9, nesterov=True, foreach=True),
    "adamw": partial(optim.AdamW, **_ADAPTIVE),
    "fused_adamw": partial(optim.AdamW, fused=True, **_ADAPTIVE),
    "amsgrad": partial(optim.Adam, amsgrad=True, foreach=True, **_ADAPTIVE),
    "nadam": partial(optim.NAdam, **_ADAPTIVE),
    "radam": partial(optim.RAdam, **_ADAPTIVE),
    "adamax": partial(optim.Adamax, **_ADAPTIVE),
    "adagrad": partial(optim.Adagrad, initial_accumulator_value=0.1, lr_decay=0.1, **_ADAPTIVE),
    "adadelta": partial(optim.Adadelta, lr=0.1, eps=1e-2),
    "rmsprop": partial(optim.RMSprop, lr=0.003, eps=3e-2, momentum=0.5, centered=True),
    "asgd": partial(optim.ASGD, lr=0.05, t0=1),
    "adafactor": partial(optim.Adafactor, eps=(1e-2, 1e-3)),
    "muon": partial(optim.Muon, lr=2e-4, ns_steps=1),  # small steps, as it computes in bf16
    "lars": partial(Lars, lr=0.05, momentum=0.5),
    "group_state": Anchored,
    "elementwise": Elementwise,
}


def build_scheduler(name: str, optimizer: optim.Optimizer, steps: int) -> lr_scheduler.LRScheduler:
    match name:
        case "step":
            return lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
        case "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, T_max=steps + 1)
        case "lambda":
            return lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        case "one_cycle":
            has_momentum = bool({"momentum", "betas"} & optimizer.defaults.keys())
            return lr_scheduler.OneCycleLR(
                optimizer, optimizer.defaults["lr"], 2 * steps, cycle_momentum=has_momentum
            )
        case "sequential":
            warmup = lr_scheduler.LinearLR(optimizer, 0.5)
            decay = lr_scheduler.ExponentialLR(optimizer, 0.8)
            return lr_scheduler.SequentialLR(optimizer, [warmup, decay], milestones=[2])
    raise ValueError(f"There is no scheduler {name}.")
