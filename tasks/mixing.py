"""Several sources in one training: their flags, and the sampler that follows their weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from trainer import EpochSampler, TrainerError, setting
from utils.data.mixture import Mixture


@dataclass
class SourceFlags:
    """To go before a `TrainConfig` among a config's bases."""

    sources: list[str] = setting(default_factory=list, is_published=False, kw_only=True)
    """Several sources to mix, in place of `train_data`."""
    source_weights: list[float] = setting(default_factory=list, kw_only=True)
    """Each source's share of the samples. Unset: in proportion to its size."""
    when_source_ends: Literal["repeat", "stop"] = setting(
        "repeat", may_change_on_resume=False, kw_only=True
    )
    """Begin a source again once it has run out, or end the epoch before that."""

    def __post_init__(self: Any) -> None:
        super().__post_init__()  # type: ignore[misc]
        if self.train_data and self.sources:
            raise TrainerError("Give --train_data or --sources, not both.")
        if self.source_weights:
            check_weights(self.source_weights, self.sources)
        if self.when_source_ends == "stop" and self.max_epochs is None:
            vars(self).update(max_epochs=1)


def check_weights(weights: list[float], sources: list[str]) -> None:
    if len(weights) != len(sources) or min(weights, default=-1) < 0 or sum(weights) <= 0:
        raise TrainerError("Give one weight for each of --sources, none below 0 and one above.")


class MixtureSampler(EpochSampler):
    """An epoch is as many steps as one pass over all sources takes at the first batch size.

    One that `stops` ends before any source repeats a sample.
    """

    def __init__(self, mixture: Mixture, batch_size: int, stops: bool = False) -> None:
        super().__init__()
        self.mixture, self.steps = mixture, math.ceil(sum(mixture.counts) / batch_size)
        if stops:
            self.steps = mixture.steps_without_repeats()
        if not self.steps:
            raise TrainerError(
                "A source runs out within the first batch. Lower its weight, or use "
                "--when_source_ends repeat."
            )

    def __len__(self) -> int:
        return self.steps

    def batches_from(self, start: int) -> Iterator[list[int]]:
        before = self.epoch * self.steps
        return map(self.mixture.batch, range(before + start + 1, before + self.steps + 1))
