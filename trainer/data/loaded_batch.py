"""A global batch as one rank has it: its own micro-batches, their weights, and all outputs."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..distributed.world import World
from ..errors import TrainerError
from .batching import (
    Fetcher,
    GlobalBatch,
    MicroBatch,
    Term,
    assign_to_rank,
    split_batch,
    to_device,
)
from .evaluation import Outputs, check_rows, detached, in_order

LossWeight = Callable[[Any], Any]
_BARE = "its only output"


class LoadedBatch:
    def __init__(
        self,
        batch: GlobalBatch,
        loaded: dict[int, Any],
        loss_weight: LossWeight | None,
        fetcher: Fetcher,
        world: World,
    ) -> None:
        self.batch, self.loaded, self.fetcher, self.world = batch, loaded, fetcher, world
        self.loss_weight = loss_weight
        self.size = sum(map(len, batch.micro_batches))
        self.is_split = len(batch.micro_batches) > 1 or world.size > 1
        self.has_idle_samples = False
        """Whether a micro-batch of any rank's has no weight, and so does not run."""
        self._weighted: tuple[list[MicroBatch], float] | None = None

    def by_loss_weight(self) -> tuple[list[MicroBatch], float]:
        """Not before it is needed, as a batch that is only generated from may have no targets."""
        self._weighted = self._weighted or self._with_weights(self.loss_weight)
        return self._weighted

    def by_samples(self) -> list[MicroBatch]:
        if not self.size:
            raise TrainerError("step.with_samples was given no samples, so there are no outputs.")
        return self._with_weights(None)[0]

    def of_other_samples(self, samples: list[Any], size: int, number: int) -> "LoadedBatch":
        """`number` tells these from the step's other samples, for the collator's seeds."""
        step, epoch, world = self.batch.step, self.batch.epoch, self.world
        fetcher = Fetcher(samples, self.fetcher.collate, self.fetcher.seed, f"samples {number}")
        parts = split_batch(list(range(len(samples))), size)
        own = assign_to_rank(len(parts), world.data_rank, world.data_size)
        loaded = fetcher[step, epoch, {index: parts[index] for index in own if index < len(parts)}]
        batch = GlobalBatch(step, epoch, parts)
        return LoadedBatch(batch, loaded, self.loss_weight, fetcher, world)

    def from_all_ranks(self, own: list[MicroBatch], outputs: list[Any]) -> dict[int, Outputs]:
        """Each micro-batch's outputs, by its index, on this rank's device."""

        def without_padding() -> dict[int, Outputs]:
            kept = {}
            for micro, output in zip(own, outputs, strict=True):
                if micro.weight:
                    kept[micro.index] = detached(as_outputs(output), torch.device("cpu"))
                    check_rows(kept[micro.index], len(self.batch.micro_batches[micro.index]))
            return kept

        shares = self.world.on_every_rank(without_padding)
        everyones = {index: output for share in shares for index, output in share.items()}
        return to_device(dict(sorted(everyones.items())), self.world.device)

    def in_order(self, outputs: dict[int, Outputs]) -> Any:
        """A row for each sample, in the order in which the sampler gave them."""
        places = np.arange(self.size)
        if self.batch.unsorted is not None and not self.fetcher.is_stream:
            indices = np.concatenate(self.batch.micro_batches)
            places[np.argsort(indices, kind="stable")] = np.argsort(
                self.batch.unsorted, kind="stable"
            )
        joined = in_order(list(outputs.values()), places)
        return joined.get(_BARE, joined)

    def _with_weights(self, loss_weight: LossWeight | None) -> tuple[list[MicroBatch], float]:
        weights: list[float] = [len(items) for items in self.batch.micro_batches]
        terms: list[Any] = [None] * len(weights)
        if loss_weight is not None and weights:
            weights, terms = _all_weights(len(weights), self.loaded, loss_weight, self.world)
            self.has_idle_samples = any(weights) and not all(weights)
        if not any(weights):
            return [], 0
        return self._own_micro_batches(weights, terms, loss_weight is None), sum(weights)

    def _own_micro_batches(
        self, weights: list[float], terms: list[Any], counts_samples: bool
    ) -> list[MicroBatch]:
        """Padding included."""
        batch, loaded, world, micro_batches = self.batch, self.loaded, self.world, []
        for index in assign_to_rank(len(weights), world.data_rank, world.data_size):
            if index in loaded and weights[index] > 0:
                source, weight, samples = index, weights[index], loaded[index]
            else:
                # Zero times NaN is NaN, so even padding needs targets.
                usable = [i for i, weight in enumerate(weights) if weight > 0]
                source, weight = ([i for i in usable if i in loaded] or usable)[-1], 0
                if source in loaded:
                    samples = copy.deepcopy(loaded[source])
                else:
                    items = batch.micro_batches[source]
                    samples = self.fetcher.fetch(batch.step, batch.epoch, source, items)
            micro_batches.append(MicroBatch(samples, index, weight, terms[source], counts_samples))
        return micro_batches


def as_outputs(result: Any) -> Any:
    """A function may return one tensor or list in place of a dict."""
    return {_BARE: result} if isinstance(result, torch.Tensor | list) else result


def weighted_micro_batches(*parts: Any) -> tuple[list[MicroBatch], float]:
    """Takes `LoadedBatch`'s arguments. The release had this as `batching.weigh`."""
    return LoadedBatch(*parts).by_loss_weight()


def _all_weights(
    count: int, loaded: dict[int, Any], loss_weight: LossWeight, world: World
) -> tuple[list[float], list[Any]]:
    """Of every rank's micro-batches, and the terms of each if `loss_weight` returns a dict."""
    given = {index: loss_weight(batch) for index, batch in loaded.items()}
    has_terms = any(isinstance(weight, Mapping) for weight in given.values())
    own = [0.0 if has_terms else float(given.get(index, 0)) for index in range(count)]
    *sums, any_has_terms = world.sum([*own, has_terms])
    if not any_has_terms:
        copies = world.size // world.data_size
        return _checked([weight / copies for weight in sums]), [None] * count

    def as_numbers() -> dict[int, dict[str, float]]:
        if not all(isinstance(each, Mapping) for each in given.values()):
            raise TrainerError("loss_weight must return a dict for every batch, or for none.")
        return {i: {k: float(v) for k, v in each.items()} for i, each in given.items()}

    counts = {i: each for share in world.on_every_rank(as_numbers) for i, each in share.items()}
    names = dict.fromkeys(name for index in range(count) for name in counts[index])
    columns = {k: _checked([counts[i].get(k, 0.0) for i in range(count)]) for k in names}
    totals = {name: sum(column) for name, column in columns.items()}
    terms = [{k: Term(columns[k][i], totals[k]) for k in names} for i in range(count)]
    return [sum(counts[index].values()) for index in range(count)], terms


def _checked(weights: list[float]) -> list[float]:
    if not all(0 <= weight < math.inf for weight in weights):
        raise TrainerError(f"loss_weight must be finite and not negative. It gave {weights}.")
    return weights
