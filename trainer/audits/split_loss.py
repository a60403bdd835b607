"""The audit that a loss does not depend on how the batch is split into micro-batches.

Two neighbouring micro-batches, weighted as the step weighs them, must give the loss that they give
as one. It holds whatever the cause: a denominator, a collator that drops rows, or coupled samples.
"""

import itertools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from ..data.batching import MicroBatch, assign_to_rank
from ..distributed.world import World
from ..errors import AuditError
from ..model.passes import Pass
from .noise import VaryNoise
from .trial_losses import Losses, TrialLosses

_SHARE_OF_LOSS = 2e-5
"""A smaller gap is taken for rounding."""
_REPEATS = 8
_SPREAD = 0.1
"""A gap is real if it stays within this share of itself under every seed. Noise does not."""

Trial = Callable[[int, Callable[[], AbstractContextManager]], Losses]
"""From a seed, and what the model runs under, to the losses of one pair of micro-batches."""


@dataclass
class SplitLossAudit:
    """An observer of the passes of audited steps. The ranks share out the pairs."""

    trials: TrialLosses
    world: World

    def before_pass(self, this_pass: Pass) -> None:
        pass

    def before_micro_batch(self, micro: MicroBatch) -> None:
        pass

    def after_pass(self, this_pass: Pass) -> None:
        if this_pass.loss is None:
            return
        world, batch = self.world, this_pass.loss.batch.global_batch
        pairs: list[Any] = list(itertools.pairwise(batch.micro_batches))
        if not pairs:
            return

        with self.trials.of_pass(this_pass) as trial_of:
            for index in assign_to_rank(len(pairs), world.data_rank, world.data_size):
                # A rank without a pair of its own repeats one, as a sharded model needs all ranks.
                trial = trial_of(pairs[index % len(pairs)])
                if not world.any(_has_gap(trial(0, nullcontext))):
                    continue
                for losses in world.all_gather(self._lasting_gap(trial)):
                    if losses:
                        raise _depends_on_the_split(batch.step, losses)
                return  # The gap was noise, which would hide a real one in the other pairs too.

    def _lasting_gap(self, trial: Trial) -> Losses | None:
        first = trial(1, VaryNoise)
        lasts = _has_gap(first)
        for seed in range(2, _REPEATS + 1):
            if not self.world.any(lasts):
                break
            again = trial(seed, VaryNoise)
            lasts &= math.isclose(again.gap, first.gap, rel_tol=_SPREAD)
        return first if lasts else None


def _has_gap(losses: Losses) -> bool:
    """A loss that could not be computed is NaN, and so has none."""
    return abs(losses.gap) > _SHARE_OF_LOSS * max(abs(losses.joined), abs(losses.split))


def _depends_on_the_split(step: int, losses: Losses) -> AuditError:
    return AuditError(
        f"The loss depends on how the batch is split. In step {step}, two micro-batches give "
        f"{losses.split:.6g}, but the same samples in one batch give {losses.joined:.6g}.\n"
        "- For a mean over anything but the samples, such as tokens or the rows that the collator "
        "keeps, return their number from loss_weight. Turn a sum into a mean, and mask padding.\n"
        "- For a loss that compares samples with each other, use step.backward_joint.\n"
        "- If each micro-batch is meant to have a loss of its own, add --per_micro_batch_loss."
    )
