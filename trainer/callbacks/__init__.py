"""Optional behaviour. Every hook runs on every rank, with the same arguments."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol

import torch

from ..checkpoint.format import Checkpoint
from ..checkpoint.tensors import Collection, TensorState, entry_of
from ..engines.base import Engine
from ..model.shards import Shard

if TYPE_CHECKING:
    from ..trainer import Trainer


class Callback:
    def on_start(self, trainer: Trainer) -> None:
        """Before this launch's first step, after any state has been restored."""

    def before_update(self, trainer: Trainer) -> str | None:
        """Before clipping, with the batch's `.grad`. Return a reason, on every rank, to drop it."""
        return None

    def on_step_end(self, trainer: Trainer, updated: bool) -> None:
        """After each step, before it is logged or saved."""

    def on_epoch_end(self, trainer: Trainer) -> None:
        """After `on_step_end` of an epoch's last step, before any evaluation or save."""

    def on_evaluate(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """After an evaluation. What is added to `metrics` is logged with them."""

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """Before a row of training or evaluation metrics is written. It may add to them."""

    def on_end(self, trainer: Trainer) -> None:
        """When this launch ends, also by a signal or an error. Use no collective here."""

    def state_dict(self) -> dict[str, Any]:
        """JSON to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back `state_dict()`."""

    def weight_copies(self) -> dict[str, dict[str, torch.Tensor]]:
        """Labelled dicts of tensors like `shard.weight()`, to be saved, and refilled on resume."""
        return {}


class CallbackOwner(Protocol):
    """The trainer, which each hook is given."""

    callbacks: list[Callback]
    updating_optimizer: str


class Hooks:
    """Calls a hook of every callback, so that the loop and the step need not know the trainer."""

    def __init__(self, trainer: CallbackOwner, engine: Engine) -> None:
        self._trainer, self._engine = trainer, engine

    def call(self, name: str, *args: Any) -> list[Any]:
        results = []
        for callback in self._trainer.callbacks:
            hook = getattr(callback, name)
            # The library's own hooks work on the shards, and so need no weight to be gathered.
            if str(getattr(hook, "__module__", "")).startswith(__name__):
                results.append(hook(self._trainer, *args))
                continue
            with self._engine.between_passes(sees_gradients=name == "before_update"):
                results.append(hook(self._trainer, *args))
        return results

    def has(self, name: str) -> bool:
        """Whether any callback has a hook of this name that does something."""
        hooks = (getattr(callback, name) for callback in self._trainer.callbacks)
        return any(getattr(hook, "__func__", hook) is not getattr(Callback, name) for hook in hooks)

    def before_update(self, optimizer: str) -> str | None:
        """Returns the first callback's reason to skip the update, if any has one."""
        self._trainer.updating_optimizer = optimizer
        return next(filter(None, self.call("before_update")), None)

    def end(self, error: type[BaseException] | None) -> None:
        """Call every `on_end`, also if one fails."""
        trainer: Any = self._trainer
        with ExitStack() as calls:
            # After an error the ranks may be anywhere, so nothing can be gathered for the hooks.
            if error is None and trainer.callbacks:
                calls.enter_context(self._engine.between_passes(sees_gradients=False))
            for callback in trainer.callbacks:
                calls.callback(callback.on_end, trainer)


class CallbackStates(TensorState):
    """The callbacks' part of a checkpoint."""

    def __init__(self, trainer: CallbackOwner, shards: dict[str, Shard]) -> None:
        self._trainer, self._shards = trainer, shards

    def state_dict(self) -> dict[str, Any]:
        return {key: callback.state_dict() for key, callback in self._keyed().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, callback in self._keyed().items():
            if key in state:
                callback.load_state_dict(state[key])

    def tensors(self) -> dict[str, Collection]:
        return {
            label: {name: entry_of(self._shards[name], piece) for name, piece in pieces.items()}
            for callback in self._trainer.callbacks
            for label, pieces in callback.weight_copies().items()
        }

    def load_tensors(self, checkpoint: Checkpoint) -> None:
        for callback in self._trainer.callbacks:
            for label, pieces in callback.weight_copies().items():
                for name, whole in checkpoint.read_all(label):
                    shard = self._shards[name]
                    pieces[name] = torch.empty_like(shard.weight()).copy_(shard.select(whole))

    def _keyed(self) -> dict[str, Callback]:
        """By class and count, so that adding a callback does not shift the others' state."""
        seen: Counter[str] = Counter()
        keyed = {}
        for callback in self._trainer.callbacks:
            name = type(callback).__name__
            seen[name] += 1
            keyed[name if seen[name] == 1 else f"{name}.{seen[name]}"] = callback
        return keyed
