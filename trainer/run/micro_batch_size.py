"""The micro-batch size of a launch: the given one, else the run's, else a share of the batch."""

import math
from dataclasses import dataclass

from ..checkpoint.format import Checkpoint
from ..config import UNSPLIT, TrainConfig, chosen_names
from ..config.origins import before_override
from ..messages import notice
from .inheritance import Saved


@dataclass(frozen=True)
class MicroBatchPlan:
    size: int
    needs_search: bool
    """Whether `--micro_batch_size auto` has yet to search. Until it has, `size` stands in."""
    is_from_search: bool
    """For the checkpoint's `micro_batch_size_was_found`, so that a resume does not search again."""
    follows_ranks: bool
    """Whether nothing has fixed the size, so that each rank can take its share in one pass."""


def known_micro_batch_size(config: TrainConfig, saved: Saved | None) -> int | None:
    """The size, where it does not depend on the number of ranks."""
    asked = before_override(config, "micro_batch_size")
    kept = _kept_size(config, saved)
    if asked in (None, "auto"):
        return kept
    if "micro_batch_size" in chosen_names(config):
        return asked
    # A task's default counts for a new run, and for one that has always followed it.
    follows_default = saved is not None and "micro_batch_size" in saved.left_at_default
    return asked if follows_default else kept or asked


def plan_micro_batches(
    config: TrainConfig, checkpoint: Checkpoint | None, data_ranks: int
) -> MicroBatchPlan:
    """For training, with a merged config and the checkpoint that is resumed."""
    known_size = known_micro_batch_size(config, checkpoint)
    size = known_size or _default_size(config, data_ranks)
    kept_size = _kept_size(config, checkpoint)
    keeps_found_size = False
    if checkpoint and size == kept_size:
        keeps_found_size = checkpoint.state["micro_batch_size_was_found"]
    if not config.global_batch_tokens and size != UNSPLIT:
        size = min(size, config.global_batch_size)
    is_auto = before_override(config, "micro_batch_size") == "auto"
    return MicroBatchPlan(
        size,
        needs_search=is_auto and not keeps_found_size,
        is_from_search=is_auto or keeps_found_size,
        follows_ranks=not (
            known_size or is_auto or config.micro_batch_tokens or config.deterministic
        ),
    )


def _kept_size(config: TrainConfig, saved: Saved | None) -> int | None:
    if saved is None:
        return None
    syncs_batch_norm = config.sync_batch_norm
    if syncs_batch_norm is None:
        syncs_batch_norm = saved.stored_settings.get("sync_batch_norm")
    if syncs_batch_norm and config.mode == "train":
        return None  # It is exact only with one micro-batch on each rank, however many there are.
    return saved.stored_settings.get("micro_batch_size")


def _default_size(config: TrainConfig, data_ranks: int) -> int:
    if not config.deterministic:
        return math.ceil(config.global_batch_size / data_ranks)
    # A rank's share of the batch would tie the bits to the number of ranks.
    size = math.ceil(config.global_batch_size / 8)
    notice(
        f"--deterministic uses --micro_batch_size {size}, an eighth of the batch, on any "
        "number of ranks. Set it larger for speed on fewer than 8, or smaller to keep more busy."
    )
    return size
