"""The audit that a loss does not depend on how the batch is split into micro-batches.

Two neighbouring micro-batches, weighted as the step weighs them, must give the loss that they give
as one. It holds whatever the cause: a denominator, a collator that drops rows, or coupled samples.
"""

import itertools
import math
from contextlib import nullcontext
from dataclasses import dataclass

from ..data.batching import MicroBatch, assign_to_rank
from ..distributed.signals import StopSignal
from ..errors import AuditError
from ..messages import notice
from ..model.passes import Pass
from ..model.sync_batch_norm import has_batch_norm
from .noise import VaryNoise
from .trial_losses import Losses, Trial, Trials, TrialTools

_SHARE_OF_LOSS = 2e-5
"""A smaller gap is taken for rounding, as is one that is smaller than the next."""
_LEAST_GAP = 1e-7
_REPEATS = 8
_SPREAD = 0.1
"""A gap is real if it stays within this share of itself under every seed. Noise does not."""


@dataclass
class SplitLossAudit:
    """An observer of the passes of audited steps. The ranks share out the pairs."""

    tools: TrialTools
    stop_signal: StopSignal

    def before_pass(self, this_pass: Pass) -> None:
        pass

    def before_micro_batch(self, micro: MicroBatch) -> None:
        pass

    def after_pass(self, this_pass: Pass) -> None:
        if this_pass.loss is None:
            return
        world, batch = self.tools.engine.world, this_pass.loss.batch.global_batch
        pairs = list(itertools.pairwise(batch.micro_batches[: batch.held_by_all]))
        # A job that is being preempted has only seconds to save.
        if not pairs or world.any(self.stop_signal.received > 0):
            return

        trials = Trials(self.tools, this_pass.loss, this_pass.run_again)
        with trials.running():
            for index in assign_to_rank(len(pairs), world.data_rank, world.data_size):
                # A rank without a pair of its own repeats one, as a sharded model needs all ranks.
                trial = trials.of_pair(pairs[index % len(pairs)])
                # Most programs pass this first trial, which is spared the cost of `VaryNoise`.
                has_gap = world.any(_has_gap(trial(0, nullcontext())))
                if has_gap and self._is_noise(trial, batch.step):
                    _abstain("it is random, or rounds too coarsely")
                    return
        if trials.failure:
            _abstain(f"two micro-batches in one gave {trials.failure}")

    def _is_noise(self, trial: Trial, step: int) -> bool:
        """Refuses a gap that lasts under other seeds. Returns whether one has come and gone."""
        world = self.tools.engine.world
        noise = VaryNoise(skips_batch_norm=has_batch_norm(self.tools.model))
        first = trial(1, noise)
        had_gap = lasts = _has_gap(first, noise.coarsest_rounding)
        for seed in range(2, _REPEATS + 1):
            if not world.any(lasts):
                break
            lasts &= math.isclose(trial(seed, noise).gap, first.gap, rel_tol=_SPREAD)

        for losses in world.all_gather(first if lasts else None):
            if losses:
                raise _depends_on_the_split(step, losses)
        return world.any(had_gap)


def _has_gap(losses: Losses, rounding: float = 0.0) -> bool:
    """A loss that could not be computed is NaN, and so has none."""
    size = max(abs(losses.joined), abs(losses.split))
    return abs(losses.gap) > max(_SHARE_OF_LOSS, 4 * rounding) * size + _LEAST_GAP


def _abstain(reason: str) -> None:
    notice(
        f"the audit cannot tell whether the loss depends on how the batch is split, as {reason}. "
        "Make sure that it is a mean over the samples, or over what loss_weight counts.",
        once=True,
    )


def _depends_on_the_split(step: int, losses: Losses) -> AuditError:
    return AuditError(
        f"The loss depends on how the batch is split. In step {step}, two micro-batches give "
        f"{losses.split:.6g}, but the same samples in one batch give {losses.joined:.6g}.\n"
        "- For a mean over anything but the samples, such as tokens, class weights or the rows "
        "that the collator keeps, return their sum from loss_weight. Only a cross-entropy that is "
        "returned as it is, from uncompiled code, needs none. Turn a sum into a mean, and mask "
        "padding.\n"
        "- For a loss that compares samples with each other, use step.backward_joint.\n"
        "- If each micro-batch is meant to have a loss of its own, add --per_micro_batch_loss."
    )
