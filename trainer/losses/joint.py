"""A loss over the whole global batch at one micro-batch's memory, by caching its gradient.

The method is Gao et al.'s (2021). Encode each micro-batch without a graph, take the loss's gradient
with respect to all the outputs, then encode each again and pass its rows of that gradient back.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..data.batching import WHOLE_BATCH, MicroBatch
from ..data.loaded_batch import LoadedBatch, as_outputs
from ..errors import TrainerError
from ..model.buffers import Snapshot
from ..old_run import Run
from .scalars import as_scalars

Function = Callable[[Any], Any]


class JointLoss:
    def __init__(
        self,
        run: Run,
        batch: LoadedBatch,
        forward: Callable[[Function, MicroBatch], Any],
        share_of_loss: Callable[[Any, MicroBatch, float], torch.Tensor],
    ) -> None:
        self._run, self._batch, self._buffers = run, batch, run.model_buffers
        self._forward, self._share_of_loss = forward, share_of_loss
        self._buffers_before = self._buffers.snapshot()
        self._buffers_after: Snapshot | None = None
        self._replay_gaps: list[torch.Tensor] = []

    def encode(self, encode: Function) -> None:
        """Afterwards, `micro_batches` has the whole batch's outputs and then those to replay."""
        batch, own = self._batch, self._batch.by_samples()
        self._buffers.begin_pass()
        outputs, self._wrote_weights = self._run.engine.forward_passes(
            own, partial(self._forward, encode), is_split=True
        )
        self._outputs = batch.from_all_ranks(own, outputs)
        for tensor in filter(_can_have_gradient, tree_leaves(self._outputs)):
            tensor.requires_grad_()
        weight = batch.size * self._run.engine.whole_batch_share
        self.micro_batches = [MicroBatch(batch.in_order(self._outputs), WHOLE_BATCH, weight), *own]

    def forward(self, loss_fn: Function, encode: Function, micro: MicroBatch, _: bool) -> Any:
        """Something whose backward pass gives this micro-batch's part of the gradient."""
        if micro.index == WHOLE_BATCH:
            scalars, _ = as_scalars(self._forward(loss_fn, micro), micro, self._batch.size)
            return self._share_of_loss(scalars, micro, self._batch.size)
        if self._buffers_after is None:  # the replay must meet the buffers that the first pass met
            self._buffers_after = self._buffers.snapshot()
            self._buffers.go_back_to(self._buffers_before)
            self._buffers.begin_pass()
        outputs = as_outputs(self._forward(encode, micro))
        first = self._outputs[micro.index if micro.weight else min(self._outputs)]
        share = self._run.engine.whole_batch_share
        total = torch.zeros((), device=self._run.world.device)
        for name, cached in first.items():
            for new, old in zip(tree_leaves(outputs[name]), tree_leaves(cached), strict=False):
                if not (_can_have_gradient(new) and new.requires_grad and old.grad is not None):
                    continue
                if micro.weight:
                    total = total + (new * old.grad.conj()).real.sum() / share
                    self._replay_gaps.append(((new - old).norm() / old.norm()).detach())
                else:
                    total = total + new.real.sum() * 0
        return total

    def finish(self) -> None:
        run = self._run
        assert self._buffers_after is not None
        self._buffers.go_back_to(self._buffers_after)
        if self._wrote_weights and (written := run.engine.writes.latest):
            raise TrainerError(
                f"encode writes to {min(written)}, and step.backward_joint calls it twice. Write "
                "it in train_batch, before that call."
            )
        rounding = 1e-3 if run.config.precision == "fp32" else 5e-2
        if any(run.world.max([any(gap > rounding for gap in self._replay_gaps)])):
            raise TrainerError(
                "step.backward_joint calls encode twice on each micro-batch, and got two different "
                "results. Draw random numbers from the global generators, leave the batch "
                "unchanged, and keep state in buffers."
            )


def _can_have_gradient(value: Any) -> bool:
    return torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())
