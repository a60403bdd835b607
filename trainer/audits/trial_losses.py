"""Compute a pass's loss again, on other splits of its samples, without leaving a trace."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..data.batching import WHOLE_BATCH, Fetcher, GlobalBatch, LoadedBatch, MicroBatch, to_device
from ..data.seeding import seed_generators
from ..distributed.world import World
from ..engines.base import Engine
from ..losses.denominators import denominator_of
from ..losses.scalars import as_scalars
from ..model.buffers import Buffers
from ..model.passes import MeanLoss
from ..model.precision import allow_tf32
from ..run.process_state import keeping_process_state
from ..torch_internals import BatchNorm
from .no_trace import keeping_attributes, keeping_generators, with_inner_datasets
from .noise import zero_dropout_rates

Context = Callable[[], AbstractContextManager]
Pair = tuple[list[Any], list[Any]]
"""Two micro-batches' indices, or a stream's samples."""


class Losses(NamedTuple):
    joined: float = math.nan
    split: float = math.nan

    @property
    def gap(self) -> float:
        return self.split - self.joined


Trial = Callable[[int, AbstractContextManager], Losses]
"""From a seed, and what the model runs under, to the losses of one pair."""


@dataclass(kw_only=True)
class TrialTools:
    task: object
    model: nn.Module
    engine: Engine
    buffers: Buffers
    undoing_writes: Context
    """Takes back what a forward pass writes to the weights."""
    muting_media: Context


class Trials:
    """Those of one pass. All ranks must make and run theirs together."""

    def __init__(self, tools: TrialTools, loss: MeanLoss, run_again: Callable[[], None]) -> None:
        self._tools, self._loss, self._run_again = tools, loss, run_again
        self._world = tools.engine.world
        self._modules = list(tools.model.modules())
        # The step cannot see a denominator inside compiled code, and then the trials must not.
        self._uses_denominators = self._world.any(loss.has_denominators())
        self._keeps_activations = False
        self.failure = ""
        """The kind of error that has last kept a trial from its result on this rank."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, there is no autocast or dropout, and BatchNorm uses its running statistics."""
        tools, fetcher = self._tools, self._loss.batch.fetcher
        datasets = with_inner_datasets(fetcher.dataset)
        owners = [tools.task, *self._modules, fetcher.collate, *datasets]
        with (
            keeping_process_state(),
            keeping_generators([*owners, self._loss.function]),
            keeping_attributes(owners),
            tools.muting_media(),
            torch.compiler.set_stance("force_eager"),  # Each new shape would be compiled anew.
        ):
            allow_tf32(False)
            zero_dropout_rates(tools.model)
            for module in self._modules:
                if isinstance(module, BatchNorm):
                    module.training = False
            yield

    def of_pair(self, pair: Pair) -> Trial:
        return partial(self._run, *_read_once(self._loss.batch, pair))

    def _run(
        self, fetcher: Fetcher, pair: Pair, seed: int, noise: AbstractContextManager
    ) -> Losses:
        def attempt() -> Losses:
            joined = self._loss_of(fetcher, [pair[0] + pair[1]], seed, noise)
            return Losses(joined, split=self._loss_of(fetcher, list(pair), seed, noise))

        losses = self._call_model(attempt)
        has_failed = self._world.any(losses is None)
        if has_failed and not self._keeps_activations:
            # A loss that takes a gradient of its own needs them.
            self._keeps_activations, self.failure = True, ""
            losses = self._call_model(attempt)
            has_failed = self._world.any(losses is None)
        if has_failed and self._tools.engine.shards_model:
            # An engine prefetches by the last pass's calls, which must be the same on all ranks.
            with self._from_the_same_state():
                self._run_again()
        return losses or Losses()

    def _call_model(self, attempt: Callable[[], Losses]) -> Losses | None:
        engine = self._tools.engine

        def unless_it_fails() -> Losses | None:
            try:
                with ExitStack() as afterwards:
                    afterwards.callback(engine.check_same_calls)
                    return attempt()
            except Exception as error:
                # The step has just run, so this is no fault of the program. Memory may be short.
                self.failure = f"a {type(error).__name__}"
                return None

        # To the user's code and to the engine, these are repeats that must not count.
        engine.micro_batch = MicroBatch(None, WHOLE_BATCH, weight=0, total_weight=0, share=0)
        with torch.no_grad():
            return engine.call_model(unless_it_fails)

    def _loss_of(
        self, fetcher: Fetcher, parts: list[list[Any]], seed: int, noise: AbstractContextManager
    ) -> float:
        """What a step on one rank would take as the loss of a batch with these micro-batches."""
        loss, device = self._loss, self._world.device
        epoch = loss.batch.global_batch.epoch
        loaded = fetcher[seed, epoch, dict(enumerate(parts))]
        batch = LoadedBatch(
            GlobalBatch(seed, epoch, parts), loaded, fetcher, World(device), loss.batch.loss_weight
        )
        by_weight, by_denominator = [], []
        for micro in batch.by_loss_weight():
            seed_generators("trial", seed, len(parts), micro.index, device=device)
            with self._from_the_same_state(), torch.enable_grad(), self._saving():
                with noise:
                    returned = loss.function(self._tools.model, to_device(micro.batch, device))
                value = as_scalars(returned, micro, loss.may_omit_terms)[0]["loss"]
                denominator = denominator_of(value) if self._uses_denominators else None
            by_weight.append((value.item(), micro.weight))
            if denominator is not None:
                by_denominator.append((value.item(), denominator.item()))
        return _weighted_mean(by_denominator or by_weight)

    @contextmanager
    def _from_the_same_state(self) -> Iterator[None]:
        tools = self._tools
        buffers = tools.buffers.snapshot()
        with tools.undoing_writes(), keeping_attributes([tools.task, *self._modules]):
            try:
                yield
            finally:
                tools.buffers.go_back_to(buffers)

    def _saving(self) -> AbstractContextManager:
        """The graph is needed for its denominator alone. Without activations, two batches fit."""
        if self._keeps_activations:
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(_only_vectors, _unless_dropped)


def _weighted_mean(values_and_weights: list[tuple[float, float]]) -> float:
    counted = [(value, weight) for value, weight in values_and_weights if weight]
    if not counted:
        return math.nan
    return sum(value * weight for value, weight in counted) / sum(weight for _, weight in counted)


def _only_vectors(tensor: torch.Tensor) -> torch.Tensor | None:
    """A denominator and class weights are among them."""
    return tensor.detach() if tensor.ndim <= 1 else None


def _unless_dropped(tensor: torch.Tensor | None) -> torch.Tensor:
    if tensor is None:
        raise RuntimeError("This trial keeps no activations.")
    return tensor


def _read_once(batch: LoadedBatch, pair: Pair) -> tuple[Fetcher, Pair]:
    """A fetcher that gives each sample with the same augmentation in every split."""
    fetcher, items = copy.copy(batch.fetcher), pair[0] + pair[1]
    samples = None
    seed_generators("trial")
    with suppress(Exception):  # The trial will meet the same error, together with the other ranks.
        samples = fetcher.read(batch.global_batch.epoch, items)
    if not isinstance(samples, list) or len(samples) != len(items):
        return fetcher, pair  # The dataset makes whole batches, which cannot be taken apart.
    places = list(range(len(items)))
    in_memory = Fetcher(_Copies(samples), fetcher.collate, fetcher.seed, "trial")
    return in_memory, (places[: len(pair[0])], places[len(pair[0]) :])


@dataclass
class _Copies:
    """A collator may change the samples that it is given."""

    samples: Sequence[Any]

    def __getitem__(self, index: int) -> Any:
        return _copy_of(self.samples[index])


def _copy_of(value: Any) -> Any:
    """A deep copy of a row would copy its whole tensor, and all else that a sample refers to."""
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) is dict:
        return {key: _copy_of(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_of, value))
    return copy.copy(value)
