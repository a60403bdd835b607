"""DistributedDataParallel: every rank holds the whole model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .base import Trainer
from .shards import Shard, StepModule, replicate
from .world import World, join


class DDPTrainer(Trainer):
    backend = "ddp"

    def _join(self) -> World:
        return join(self.config.timeout)

    def _wrap(self, blocks: list[nn.Module]) -> dict[str, Shard]:
        shards = replicate(self.model, self.optimizer, self.config, self.world)
        root = StepModule(self.model)
        # The votes travel as this parameter's gradient, which saves a collective in each step.
        like = next(p for p in self.model.parameters() if p.requires_grad)
        self._ballot = root.ballot = nn.Parameter(like.new_zeros(len(self._votes())))
        self._reduced = [parameter for parameter in root.parameters() if parameter.requires_grad]
        self._ddp = DistributedDataParallel(
            root, forward_sync_buffers=False, init_sync=False, gradient_as_bucket_view=True
        )
        # DDP lays out its buckets anew after the first backward pass, and the layout decides the
        # rounding. Spending that pass here makes a resumed run's first step like any other.
        self._ddp(lambda: sum(parameter.sum() for parameter in self._reduced)).backward()
        root.zero_grad()
        return shards

    def _forward_backward(self, compute_loss: Callable[[], torch.Tensor], is_last: bool) -> None:
        if not is_last:
            with self._ddp.no_sync():
                self._ddp(compute_loss).backward()
            return
        loss = self._ddp(lambda: _TouchAll.apply(compute_loss(), *self._reduced))
        if any(votes := self._votes()):
            self._ballot.grad = self._ballot.new_tensor(votes)
        loss.backward()

    def _count_votes(self) -> list[bool]:
        shares, self._ballot.grad = self._ballot.grad, None
        if shares is None:  # a step without targets has no backward pass
            return super()._count_votes()
        return [share > 0 for share in shares.tolist()]


class _TouchAll(torch.autograd.Function):
    """Ties every parameter to the loss, so that DDP does not wait for an unused one.

    Unlike `find_unused_parameters`, this costs no search and no collective.
    """

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (gradient, *[None] * ctx.count)
