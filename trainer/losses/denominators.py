"""Weigh a cross-entropy by what it was divided by, for a task that has no `loss_weight`.

With class weights or ignored labels, that is not the number of samples. Only the forward pass
reveals it, so the batch's total is known only after the last one. Each loss is therefore weighted
by an estimate of the total, and the gradient, which is linear in the loss, is corrected afterwards.
"""

from functools import partial

import torch
import torch.distributed as dist

from ..data.batching import MicroBatch
from ..distributed.world import World
from ..torch_internals import class_weights_of, labels_of, reduction_of

_MEAN = 1
_LOSS_NODES = ("NllLossBackward0", "NllLoss2DBackward0")
_NODES_THAT_KEEP_A_SCALAR = ("ToCopyBackward0", "ViewBackward0", "MeanBackward0", "SumBackward0")


def denominator_of(loss: torch.Tensor) -> torch.Tensor | None:
    """Of a mean that comes straight from `cross_entropy` or `nll_loss`. Any other loss has none.

    Where it is zero the loss is NaN, and this sees to it that the gradient is zero.
    """
    node = loss.grad_fn
    while node is not None and node.name() in _NODES_THAT_KEEP_A_SCALAR:
        node = node.next_functions[0][0]
    if node is None or node.name() not in _LOSS_NODES or reduction_of(node) != _MEAN:
        return None
    # The node also holds a total of its own, but not every device fills that in.
    labels, ignored_label = labels_of(node)
    labels = labels.long()  # As an index, labels of one byte would be taken for a mask.
    counts = labels != ignored_label
    if (class_weights := class_weights_of(node)) is not None:
        counts = class_weights.detach()[labels * counts] * counts
    denominator = counts.sum(dtype=torch.float64)
    node.register_hook(partial(_clear_gradient_if, denominator == 0))
    return denominator


def _clear_gradient_if(is_empty: torch.Tensor, gradients: tuple[torch.Tensor], _: object) -> None:
    gradients[0].masked_fill_(is_empty, 0)


class Estimates:
    """The denominator per sample that the last step had, for each of its passes.

    An estimate only keeps gradients at about their true size. It is saved as it affects rounding.
    """

    def __init__(self, is_fp16: bool) -> None:
        self.latest: dict[int, torch.Tensor] = {}
        # In fp16 too low an estimate would cost the step, and too high a one only a few bits.
        self._first, self._margin = (256.0, 8.0) if is_fp16 else (1.0, 1.0)

    def of_pass(self, number: int) -> torch.Tensor:
        first = torch.tensor(self._first, dtype=torch.float64)
        return self.latest.get(number, first) * self._margin

    def update(self, number: int, per_sample: torch.Tensor) -> None:
        """A pass without any target changes nothing."""
        earlier = self.latest.get(number, self._first)
        self.latest[number] = torch.where(per_sample > 0, per_sample, earlier)

    def state_dict(self) -> dict[int, float]:
        return {number: estimate.item() for number, estimate in self.latest.items()}

    def load_state_dict(self, state: dict[int, float]) -> None:
        for number, estimate in state.items():
            self.latest[number] = torch.tensor(estimate, dtype=torch.float64)


class Denominators:
    """Those of one pass over a global batch of `count` micro-batches and `size` samples."""

    def __init__(
        self, estimates: Estimates, pass_number: int, count: int, size: int, world: World
    ) -> None:
        self._estimates, self._pass_number = estimates, pass_number
        self._count, self._size, self._world = count, size, world
        self._estimate = estimates.of_pass(pass_number)
        self.own: dict[int, torch.Tensor] = {}
        """By the indices of this rank's micro-batches."""
        self.weights = torch.zeros(count, dtype=torch.float64, device=world.device)
        """What each micro-batch's loss counts for in the logs. `correction` fills them in."""

    def share_of(self, micro: MicroBatch, denominator: torch.Tensor) -> torch.Tensor:
        """What the loss is multiplied by. It is right up to the factor that `correction` gives."""
        self.own[micro.index] = denominator
        return denominator / (self._estimate * self._size)

    def correction(self) -> torch.Tensor | None:
        """The factor for the pass's gradient. All ranks must call this, after the last backward."""
        world = self._world
        if world.size == 1 and not self.own:
            return None
        # Each micro-batch has its own column, so the sum's order does not depend on the ranks.
        table = torch.zeros(2, self._count, dtype=torch.float64, device=world.device)
        if not world.repeats_another_rank:
            for index, denominator in self.own.items():
                table[0, index], table[1, index] = denominator, 1
        if world.size > 1:
            dist.all_reduce(table)
        total, found = table.sum(1)

        per_sample = total / self._size
        self.weights.copy_(table[0] / per_sample).nan_to_num_()
        self._estimates.update(self._pass_number, per_sample)
        # A batch without any target gets an infinite factor, so its update is skipped.
        return torch.where(found > 0, self._estimate / per_sample, 1.0)
