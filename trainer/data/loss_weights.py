"""What `loss_weight` counts in each micro-batch of a global batch, told to all ranks."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..distributed.world import World
from ..errors import TrainerError

LossWeight = Callable[[Any], Any]


class Term(NamedTuple):
    """One of several losses: what it counts in a micro-batch, and in the global batch."""

    weight: float
    total: float


Terms = dict[str, Term]


def exchange_weights(
    count: int, loaded: dict[int, Any], loss_weight: LossWeight, world: World
) -> tuple[list[float], list[Terms] | None]:
    """The weight of each of `count` micro-batches, and its terms if `loss_weight` gives a dict."""
    given = {index: loss_weight(batch) for index, batch in loaded.items()}
    has_terms = any(isinstance(weight, Mapping) for weight in given.values())
    own = [0.0 if has_terms else float(given.get(index, 0)) for index in range(count)]
    *sums, ranks_with_terms = world.sum_on_device([*own, has_terms])
    if ranks_with_terms:
        return _exchange_terms(count, given, world)
    # Ranks that split one model have each counted the same micro-batches.
    copies = world.size // world.data_size
    return _checked([weight / copies for weight in sums]), None


def _exchange_terms(
    count: int, given: dict[int, Any], world: World
) -> tuple[list[float], list[Terms]]:
    own = {index: _as_numbers(weights) for index, weights in given.items()}
    by_index: dict[int, dict[str, float]] = {}
    for share in world.all_gather_on_device(own):
        for index, weights in share.items():
            if weights is None:
                raise TrainerError("loss_weight must return a dict for every batch, or for none.")
            by_index[index] = weights
    counted = [by_index[index] for index in range(count)]

    terms: list[Terms] = [{} for _ in counted]
    for name in dict.fromkeys(name for weights in counted for name in weights):
        column = _checked([weights.get(name, 0.0) for weights in counted])
        for micro_batchs_terms, weight in zip(terms, column, strict=True):
            micro_batchs_terms[name] = Term(weight, sum(column))
    return [sum(weights.values()) for weights in counted], terms


def _as_numbers(weights: Any) -> dict[str, float] | None:
    if not isinstance(weights, Mapping):
        return None
    return {name: float(weight) for name, weight in weights.items()}


def _checked(weights: list[float]) -> list[float]:
    if not all(0 <= weight < math.inf for weight in weights):
        raise TrainerError(f"loss_weight must be finite and not negative. It gave {weights}.")
    return weights
