"""Sophia (Liu et al. 2023): an optimizer that needs a second pass, to estimate the curvature.

    ENTRY=examples/sophia.py sh scripts/run_train_ddp.sh

Any trainer can stand in for DDPTrainer. For a language model, count tokens in place of samples.
"""

from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from trainer import DDPTrainer, TrainConfig, TrainerError


@dataclass
class Config(TrainConfig):
    hessian_every: int = 10
    """Steps between estimates of the curvature: the paper's k."""
    gamma: float = 0.05
    """The higher, the fewer elements take the whole, clipped step."""
    max_epochs: int | None = 20
    global_batch_size: int = 64
    micro_batch_size: int | None = 32  # fixed, so that the labels are the same on any ranks
    learning_rate: float = 2e-3
    weight_decay: float = 0.1


class Sophia(torch.optim.Optimizer):
    """The paper's algorithm 3, with its Gauss-Newton-Bartlett estimator."""

    elementwise = True  # so that FSDP and ZeRO shard its state

    def __init__(self, params: Any, lr: float, weight_decay: float, gamma: float) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "gamma": gamma}
        super().__init__(params, {**defaults, "betas": (0.96, 0.99), "eps": 1e-12})
        self.drawn_labels = 0
        """If not 0, the next gradient is of a loss on so many labels that the model drew itself."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state, (first, second) = self.state[weight], group["betas"]
                if not state:
                    state.update(exp_avg=torch.zeros_like(weight), hessian=torch.zeros_like(weight))
                if self.drawn_labels:
                    state["hessian"].lerp_(self.drawn_labels * weight.grad.square(), 1 - second)
                    continue
                curvature = (group["gamma"] * state["hessian"]).clamp(min=group["eps"])
                ratio = state["exp_avg"].lerp_(weight.grad, 1 - first) / curvature
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(ratio.clamp(-1, 1), alpha=group["lr"])


class Digits(DDPTrainer):
    config_class = Config

    def build_dataset(self, split: str) -> list[tuple[torch.Tensor, int]]:
        images, labels = load_digits(return_X_y=True)
        samples = list(zip(torch.tensor(images / 16).float(), labels.tolist(), strict=True))
        return samples[:1500] if split == "train" else samples[1500:]

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))

    def build_optimizer(self, model: nn.Module) -> Sophia:
        config = self.config
        if config.max_grad_norm:
            raise TrainerError("--max_grad_norm would also shrink the estimates of the curvature.")
        return Sophia(model.parameters(), config.learning_rate, config.weight_decay, config.gamma)

    def train_batch(self, step: Any) -> None:
        if (self.step - 1) % self.config.hessian_every == 0:
            self.optimizer.drawn_labels = len(step.gather(lambda model, batch: batch[1]))
            step.backward(self.loss_on_drawn_labels)
            step.update()  # which moves no weight
            self.optimizer.drawn_labels = 0
        step.backward(self.training_step)
        step.update()

    def training_step(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    def loss_on_drawn_labels(self, model: nn.Module, batch: Any) -> torch.Tensor:
        logits = model(batch[0])
        loss = F.cross_entropy(logits, self.draw_labels(logits.detach().softmax(-1), batch))
        # Its gradient, but the real loss's value, as both passes go into train/loss.
        return loss - loss.detach() + F.cross_entropy(logits.detach(), batch[1])

    def draw_labels(self, shares: torch.Tensor, batch: Any) -> torch.Tensor:
        return torch.multinomial(shares, 1)[:, 0]

    def eval_step(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        return {"accuracy": (model(batch[0]).argmax(-1) == batch[1]).float()}


if __name__ == "__main__":
    Digits.main()
