"""A loss over the whole global batch at one micro-batch's memory, by caching its gradient.

The method is Gao et al.'s (2021). Encode each micro-batch without a graph, take the loss's gradient
with respect to all the outputs, then encode each again and pass its rows of that gradient back.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..data.batching import WHOLE_BATCH, LoadedBatch, MicroBatch
from ..data.outputs import Outputs, as_outputs, gather_outputs, in_samplers_order
from ..engines.base import Reducer
from ..errors import TrainerError
from ..model.buffers import Buffers, Snapshot
from ..model.passes import Objective
from ..torch_internals import tree_leaves

ModelFunction = Callable[[Any, Any], Any]


class JointLoss:
    def __init__(
        self, batch: LoadedBatch, buffers: Buffers, reducer: Reducer, precision: str
    ) -> None:
        self._batch = batch
        self._buffers = buffers
        self._share = reducer.whole_batch_share
        self._rounding = 1e-3 if precision == "fp32" else 5e-2
        self._buffers_before = buffers.snapshot()
        self._buffers_after: Snapshot | None = None
        self._outputs: dict[int, Outputs] = {}
        self._replay_gaps: list[torch.Tensor] = []

    def cache_outputs(self, own: list[MicroBatch], outputs: list[Any]) -> list[MicroBatch]:
        """Returns what the backward pass runs over: all ranks' outputs, and then `own` again."""
        self._outputs = gather_outputs(self._batch, own, outputs)
        for tensor in filter(_can_have_gradient, tree_leaves(self._outputs)):
            tensor.requires_grad_()
        size = self._batch.size
        whole = in_samplers_order(self._batch, self._outputs)
        return [MicroBatch(whole, WHOLE_BATCH, size, size, self._share), *own]

    def objective(
        self,
        encode: ModelFunction,
        loss_fn: ModelFunction,
        forward: Callable[[ModelFunction, MicroBatch], Any],
        weigh: Callable[[Any, MicroBatch], torch.Tensor],
    ) -> Objective:
        def forward_or_replay(encode: ModelFunction, micro: MicroBatch) -> Any:
            if micro.index == WHOLE_BATCH:
                return forward(loss_fn, micro)
            self._rewind_buffers()
            return forward(encode, micro)

        def loss_or_surrogate(returned: Any, micro: MicroBatch) -> torch.Tensor:
            if micro.index == WHOLE_BATCH:
                return weigh(returned, micro)
            return self._surrogate_loss(as_outputs(returned), micro)

        return Objective(encode, forward_or_replay, loss_or_surrogate)

    def finish(self) -> None:
        assert self._buffers_after is not None
        self._buffers.go_back_to(self._buffers_after)
        if self._batch.world.any(any(gap > self._rounding for gap in self._replay_gaps)):
            raise TrainerError(
                "step.backward_joint calls encode twice on each micro-batch, and got two different "
                "results. Draw random numbers from the global generators, leave the batch "
                "unchanged, and keep state in buffers."
            )

    def _rewind_buffers(self) -> None:
        """The replay must begin with the buffers that the first pass began with."""
        if self._buffers_after is None:
            self._buffers_after = self._buffers.snapshot()
            self._buffers.go_back_to(self._buffers_before)
            self._buffers.note_power_vectors()

    def _surrogate_loss(self, outputs: Outputs, micro: MicroBatch) -> torch.Tensor:
        """A number whose gradient with respect to `outputs` is their cached gradient."""
        is_padding = micro.weight == 0
        cached = self._outputs[min(self._outputs) if is_padding else micro.index]
        total = torch.zeros((), device=self._batch.world.device)
        for name in cached:
            for new, old in zip(
                tree_leaves(outputs[name]), tree_leaves(cached[name]), strict=False
            ):
                if not (_can_have_gradient(new) and new.requires_grad and old.grad is not None):
                    continue
                if is_padding:
                    total = total + new.real.sum() * 0
                else:
                    total = total + (new * old.grad.conj()).real.sum() / self._share
                    self._replay_gaps.append(((new - old).norm() / old.norm()).detach())
        return total


def _can_have_gradient(value: Any) -> bool:
    return torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())
