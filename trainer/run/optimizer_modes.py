"""Optimizers with `train()` and `eval()`, which put other weights in the model for each.

A schedule-free optimizer takes its gradients at one point, and its result is an average. That
average is evaluated, and it is what a checkpoint holds as the model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Protocol, runtime_checkable

import torch

from ..checkpoint.format import Checkpoint
from ..checkpoint.tensors import Collection, TensorState, entry_of
from ..engines.base import Engine
from ..optim.masters import AllMasters, Masters

_LABEL = "training_weights"
_ROUNDING = 1e-5
"""Of a tensor's largest element."""


@runtime_checkable
class HasModes(Protocol):
    def train(self) -> object: ...

    def eval(self) -> object: ...


class OptimizerModes(TensorState):
    """With any other optimizer, this does nothing. All ranks must make the same calls on it."""

    def __init__(self, masters: AllMasters, engine: Engine) -> None:
        self._masters, self._engine = masters, engine
        self._training_weights: dict[str, torch.Tensor] = {}
        """In eval mode, this rank's pieces. The way there and back rounds, and these undo that,
        so that the result does not depend on how often the run is evaluated or saved."""

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_evaluating = bool(self._training_weights)
        self.eval()
        yield
        if not was_evaluating:
            self.train()

    def eval(self) -> None:
        if self._training_weights or not self._with_modes():
            return
        self.train()  # A user's callback may have changed the mode.
        held = {shard for masters in self._with_modes() for shard in masters.held}
        for name, shard in self._engine.shards.items():
            if shard in held and shard.was_trainable:
                self._training_weights[name] = shard.weight().clone()
        self._call(methodcaller("eval"))

    def train(self) -> None:
        if not self._with_modes():
            return
        self._call(methodcaller("train"))
        with self._engine.in_shards():
            while self._training_weights:
                name, before = self._training_weights.popitem()
                weight = self._engine.shards[name].weight()
                # A larger change is a write by the user's code, which is kept.
                if (
                    weight.numel()
                    and (weight - before).abs().max() <= _ROUNDING * before.abs().max()
                ):
                    weight.copy_(before)
            self._engine.copy_masters_to_model()

    def state_dict(self) -> None:
        """It has only tensors."""

    def load_state_dict(self, state: None) -> None:
        pass

    def tensors(self) -> dict[str, Collection]:
        shards, pieces = self._engine.shards, self._training_weights
        if not pieces:
            return {}
        return {_LABEL: {name: entry_of(shards[name], piece) for name, piece in pieces.items()}}

    def load_tensors(self, checkpoint: Checkpoint) -> None:
        for name, whole in checkpoint.read_all(_LABEL):
            shard = self._engine.shards[name]
            piece = shard.select(whole)
            self._training_weights[name] = torch.empty_like(shard.weight()).copy_(piece)

    def _with_modes(self) -> list[Masters]:
        self._masters.follow_optimizers()
        return [each for each in self._masters.values() if isinstance(each.optimizer, HasModes)]

    def _call(self, method: Callable[[object], object]) -> None:
        """The optimizer sees the tensors that it sees in a step."""
        with self._engine.in_shards(), torch.no_grad():
            for masters in self._with_modes():
                with masters.in_the_optimizer(with_gradients=[]):
                    method(masters.optimizer)
            self._engine.copy_masters_to_model()
