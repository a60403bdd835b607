"""A pass runs one function over all of a rank's micro-batches. These describe it to other parts."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from ..data.batching import LoadedBatch, MicroBatch


class Objective(NamedTuple):
    """A micro-batch's weighted loss is `weigh(forward(function, micro), micro)`.

    It comes in parts because a pipeline stage runs another function, and weighs nothing.
    """

    function: Callable[[Any, Any], Any]
    """Of the model and a batch."""
    forward: Callable[[Callable[[Any, Any], Any], MicroBatch], Any]
    """Calls such a function, with the micro-batch's seed and under autocast."""
    weigh: Callable[[Any, MicroBatch], torch.Tensor]


class MeanLoss(NamedTuple):
    """A loss that is taken to be the weighted mean of its micro-batches' losses."""

    function: Callable[[Any, Any], Any]
    batch: LoadedBatch
    may_omit_terms: bool
    has_denominators: Callable[[], bool]
    """After the pass: whether this rank has weighted any loss by a denominator from its graph."""


class Pass(NamedTuple):
    function: Callable[[Any, Any], Any]
    """Of the model and a batch."""
    micro_batches: list[MicroBatch]
    is_split: bool
    """Whether the model runs more than once over all ranks, where a plain loop runs it once."""
    is_replay: bool
    """Whether it runs the samples of the pass before it again, as `backward_joint` does."""
    run_again: Callable[[], None]
    """One more forward pass over the last micro-batch. All ranks must call it together."""
    loss: MeanLoss | None = None


class PassObserver(Protocol):
    """How an audit, or the machinery for a rare program, takes part in a step."""

    def before_pass(self, this_pass: Pass) -> None: ...

    def before_micro_batch(self, micro: MicroBatch) -> None:
        """Before its forward pass, and after the backward pass of the micro-batch before it."""

    def after_pass(self, this_pass: Pass) -> None: ...
