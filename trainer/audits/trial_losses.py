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
from ..model.passes import MeanLoss, Pass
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


@dataclass(kw_only=True)
class TrialLosses:
    """The trials run without autocast and dropout, and BatchNorm uses its running statistics."""

    task: object
    model: nn.Module
    engine: Engine
    buffers: Buffers
    undoing_writes: Context
    """Takes back what a forward pass writes to the weights."""
    muting_media: Context

    @contextmanager
    def of_pass(self, this_pass: Pass) -> Iterator[Callable[[Pair], Callable[..., Losses]]]:
        """Gives a maker of trials. All ranks must make and run theirs together."""
        loss = this_pass.loss
        assert loss is not None
        fetcher, modules = loss.batch.fetcher, list(self.model.modules())
        owners = [self.task, *modules, fetcher.collate, *with_inner_datasets(fetcher.dataset)]
        # The step cannot see a denominator inside compiled code, and then the trials must not.
        self._uses_denominators = self.engine.world.any(loss.has_denominators())
        self._keeps_activations = False
        with ExitStack() as stack:
            stack.enter_context(keeping_process_state())
            stack.enter_context(keeping_generators([*owners, loss.function]))
            stack.enter_context(keeping_attributes(owners))
            stack.enter_context(self.muting_media())
            # Each new shape would be compiled anew.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            allow_tf32(False)
            zero_dropout_rates(self.model)
            for module in modules:
                if isinstance(module, BatchNorm):
                    module.training = False
            yield lambda pair: partial(self._run, this_pass, *_read_once(loss, pair))

    def _run(
        self, this_pass: Pass, fetcher: Fetcher, pair: Pair, seed: int, noise: Context
    ) -> Losses:
        loss, world = this_pass.loss, self.engine.world
        assert loss is not None
        attempt = partial(self._attempt, loss, fetcher, pair, seed, noise)
        losses = self._call_model(attempt)
        has_failed = world.any(losses is None)
        if has_failed and not self._keeps_activations:
            # A loss that takes a gradient of its own needs them.
            self._keeps_activations = True
            losses = self._call_model(attempt)
            has_failed = world.any(losses is None)
        if has_failed and self.engine.shards_model:
            # An error inside a sharded block leaves it gathered, until a pass has gone through it.
            with self._from_the_same_state():
                this_pass.run_again()
        return losses or Losses()

    def _call_model(self, work: Callable[[], Losses]) -> Losses | None:
        def unless_it_fails() -> Losses | None:
            # The step has just run. So an error, as for want of memory, is no fault of the program.
            with suppress(Exception):
                try:
                    return work()
                finally:
                    self.engine.check_same_calls()
            return None

        # To the user's code and to the engine, these are repeats that must not count.
        self.engine.micro_batch = MicroBatch(None, WHOLE_BATCH, 0, 0, 0)
        with torch.no_grad():
            return self.engine.call_model(unless_it_fails)

    def _attempt(
        self, loss: MeanLoss, fetcher: Fetcher, pair: Pair, seed: int, noise: Context
    ) -> Losses:
        joined = self._loss_of(loss, fetcher, [pair[0] + pair[1]], seed, noise)
        return Losses(joined, self._loss_of(loss, fetcher, list(pair), seed, noise))

    def _loss_of(
        self, loss: MeanLoss, fetcher: Fetcher, parts: list[list[Any]], seed: int, noise: Context
    ) -> float:
        """What a step on one rank would take as the loss of a batch with these micro-batches."""
        device, epoch = self.engine.world.device, loss.batch.global_batch.epoch
        loaded = fetcher[seed, epoch, dict(enumerate(parts))]
        batch = LoadedBatch(
            GlobalBatch(seed, epoch, parts), loaded, fetcher, World(device), loss.batch.loss_weight
        )
        results = []
        for micro in batch.by_loss_weight():
            seed_generators("trial", seed, len(parts), micro.index, device=device)
            with self._from_the_same_state(), torch.enable_grad(), self._saving():
                with noise():
                    returned = loss.function(self.model, to_device(micro.batch, device))
                value = as_scalars(returned, micro, loss.may_omit_terms)[0]["loss"]
                denominator = denominator_of(value) if self._uses_denominators else None
            results.append((value.item(), micro.weight, denominator))

        if any(denominator is not None for _, _, denominator in results):
            weighted = [(value, float(denominator or 0)) for value, _, denominator in results]
        else:
            weighted = [(value, weight) for value, weight, _ in results]
        total = sum(weight for _, weight in weighted)
        if not total:
            return math.nan
        return sum(value * weight for value, weight in weighted if weight) / total

    @contextmanager
    def _from_the_same_state(self) -> Iterator[None]:
        buffers = self.buffers.snapshot()
        with self.undoing_writes(), keeping_attributes([self.task, *self.model.modules()]):
            try:
                yield
            finally:
                self.buffers.go_back_to(buffers)

    def _saving(self) -> AbstractContextManager:
        """The graph is needed for its denominator alone. Without activations, two batches fit."""
        if self._keeps_activations:
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(_only_scalars, _unless_dropped)


def _only_scalars(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.detach() if tensor.ndim == 0 else None


def _unless_dropped(tensor: torch.Tensor | None) -> torch.Tensor:
    if tensor is None:
        raise RuntimeError("This trial keeps no activations.")
    return tensor


def _read_once(loss: MeanLoss, pair: Pair) -> tuple[Fetcher, Pair]:
    """A fetcher that gives each sample with the same augmentation in every split."""
    fetcher, items = copy.copy(loss.batch.fetcher), pair[0] + pair[1]
    samples = None
    seed_generators("trial")
    with suppress(Exception):  # The trial will meet the same error, together with the other ranks.
        samples = fetcher.read(loss.batch.global_batch.epoch, items)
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
        return copy.deepcopy(self.samples[index])
