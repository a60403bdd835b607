"""Optional behaviour. Every hook runs on every rank, with the same arguments."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

import torch

from ..audits.class_mistakes import takes_epoch_ends
from ..checkpoint.format import Checkpoint
from ..checkpoint.tensors import Collection, entry_of
from ..config import TrainConfig, better_direction
from ..messages import notice, notify
from ..model.shards import Shard
from ..progress import is_better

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


class Hooks:
    """Calls a hook of every callback, so that the loop need not know the trainer."""

    def __init__(
        self,
        trainer: Any,
        callbacks: Callable[[], list[Callback]],
        between_passes: Callable[[bool], AbstractContextManager],
    ) -> None:
        self._trainer, self._callbacks, self._between_passes = trainer, callbacks, between_passes

    def call(self, name: str, *args: Any) -> list[Any]:
        results = []
        for callback in self._callbacks():
            if name == "on_epoch_end" and not takes_epoch_ends(callback):
                continue
            hook = getattr(callback, name)
            if getattr(hook, "__module__", None) == __name__:  # ours work on the shards
                results.append(hook(self._trainer, *args))
                continue
            with self._between_passes(name == "before_update"):
                results.append(hook(self._trainer, *args))
        return results

    def end(self, error: type[BaseException] | None, *_: object) -> None:
        """After an error the ranks may be anywhere, so nothing can be gathered for these."""
        with ExitStack() as calls:
            if error is None and self._callbacks():
                calls.enter_context(self._between_passes(False))
            for callback in self._callbacks():
                calls.callback(callback.on_end, self._trainer)


class CallbackStates:
    """The callbacks' part of a checkpoint."""

    def __init__(self, callbacks: Callable[[], list[Callback]], shards: dict[str, Shard]) -> None:
        self._callbacks, self._shards = callbacks, shards

    def state_dict(self) -> dict[str, Any]:
        return {key: callback.state_dict() for key, callback in self._keyed().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, callback in self._keyed().items():
            if key in state:
                callback.load_state_dict(state[key])

    def tensors(self) -> dict[str, Collection]:
        return {
            label: {name: entry_of(self._shards[name], piece) for name, piece in pieces.items()}
            for callback in self._callbacks()
            for label, pieces in callback.weight_copies().items()
        }

    def load_tensors(self, checkpoint: Checkpoint) -> None:
        for callback in self._callbacks():
            for label, pieces in callback.weight_copies().items():
                for name in checkpoint.shapes(label):
                    shard = self._shards[name]
                    piece = shard.select(checkpoint.read(label, name))
                    pieces[name] = torch.empty_like(shard.weight()).copy_(piece)

    def _keyed(self) -> dict[str, Callback]:
        """By class and count, so that adding a callback does not shift the others' state."""
        seen: Counter[str] = Counter()
        keyed = {}
        for callback in self._callbacks():
            name = type(callback).__name__
            seen[name] += 1
            keyed[name if seen[name] == 1 else f"{name}.{seen[name]}"] = callback
        return keyed


def callbacks_from_flags(config: TrainConfig) -> list[Callback]:
    callbacks: list[Callback] = []
    if config.skip_loss_spikes:
        callbacks.append(SkipLossSpikes(config.skip_loss_spikes))
    if config.ema_decay:
        callbacks.append(MovingAverage(config.ema_decay))
    if config.log_layer_norms:
        callbacks.append(LayerNorms())
    if config.profile_steps:
        callbacks.append(Profiler(*config.profile_steps))
    if config.early_stopping_patience and config.monitor:
        callbacks.append(
            EarlyStopping(config.monitor, config.early_stopping_patience, better_direction(config))
        )
    return callbacks


class EarlyStopping(Callback):
    """Finish when `patience` values of the monitor in a row bring no new best."""

    def __init__(self, monitor: str, patience: int, mode: str = "min") -> None:
        self.monitor, self.patience, self.mode = monitor, patience, mode
        self.best: float | None = None
        self.waited = 0

    def on_start(self, trainer: Trainer) -> None:
        self._finish_if_out_of_patience(trainer)

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if self.monitor in metrics:
            self.waited += 1
            if is_better(metrics[self.monitor], self.best, self.mode):
                self.best, self.waited = metrics[self.monitor], 0
            self._finish_if_out_of_patience(trainer)

    def _finish_if_out_of_patience(self, trainer: Trainer) -> None:
        if self.waited >= self.patience:
            notify(f"Stopping early: no better {self.monitor} in the last {self.waited} values.")
            trainer.is_finishing = True

    def state_dict(self) -> dict[str, Any]:
        return {"watching": [self.monitor, self.mode], "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["watching"] == [self.monitor, self.mode]:
            self.best, self.waited = state["best"], state["waited"]


class SkipLossSpikes(Callback):
    """Drop a step whose loss is `deviations` standard deviations above the recent mean."""

    HISTORY, LEAST_HISTORY = 100, 10

    def __init__(self, deviations: float) -> None:
        self.deviations = deviations
        self.losses: list[float] = []
        self._histories = {"": self.losses}
        """For each optimizer, by its name."""
        self._latest: dict[str, float] = {}

    def before_update(self, trainer: Trainer) -> str | None:
        name = trainer.updating_optimizer
        loss, losses = trainer.metric_window.step_loss(name), self._histories.setdefault(name, [])
        if len(losses) >= self.LEAST_HISTORY:
            mean, spread = statistics.fmean(losses), statistics.pstdev(losses)
            if loss > mean + self.deviations * max(spread, 1e-3 * abs(mean)):
                return f"its loss of {loss:.4g} is a spike over the recent {mean:.4g}"
        self._latest[name] = loss
        return None

    def on_step_end(self, trainer: Trainer, updated: bool) -> None:
        for name, loss in self._latest.items():
            if updated and math.isfinite(loss):
                self._histories[name][:] = [*self._histories[name][1 - self.HISTORY :], loss]
        self._latest = {}

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses, "named": {k: v for k, v in self._histories.items() if k}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = state["losses"]
        self._histories = {"": self.losses, **state.get("named", {})}


class MovingAverage(Callback):
    """An exponential moving average of the trained weights, sharded as they are."""

    is_in_model = False

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.average: dict[str, torch.Tensor] = {}

    def on_start(self, trainer: Trainer) -> None:
        for name, shard in trainer.parameter_shards.items():
            if shard.parameter.requires_grad and name not in self.average:
                shard.follow_model()
                self.average[name] = shard.weight().clone()

    def before_update(self, trainer: Trainer) -> None:
        self.on_start(trainer)  # a weight that was unfrozen joins in

    def on_step_end(self, trainer: Trainer, updated: bool) -> None:
        if updated:
            weights = [trainer.parameter_shards[name].weight() for name in self.average]
            torch._foreach_lerp_(list(self.average.values()), weights, 1 - self.decay)

    def on_evaluate(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self._swap(trainer)
        self.is_in_model = True
        averaged = trainer.run_evaluation()
        self.is_in_model = False
        self._swap(trainer)
        metrics.update({k.replace("eval/", "eval/ema/", 1): v for k, v in averaged.items()})

    def _swap(self, trainer: Trainer) -> None:
        """A module at a time, so that no rank holds the whole model."""
        for name, average in self.average.items():
            shard = trainer.parameter_shards[name]
            module, key = shard.owners[0]
            with trainer.whole_weights(module, recurse=False), torch.no_grad():
                weight = getattr(module, key)
                self.average[name] = shard.select(weight).to(average, copy=True)
                weight.copy_(shard.assemble(average))

    def weight_copies(self) -> dict[str, dict[str, torch.Tensor]]:
        return {"ema": self.average}


class LayerNorms(Callback):
    """Log each parameter's weight norm, and its gradient norm before clipping."""

    def on_start(self, trainer: Trainer) -> None:
        self._squares: dict[str, float] = {}
        self._step = 0

    def before_update(self, trainer: Trainer) -> None:
        is_last = trainer.training_data.is_complete(trainer.step, trainer.progress.epoch)
        is_logged = trainer.step % trainer.config.log_every == 0 or is_last or trainer.is_finishing
        if self._step != trainer.step:  # a step may have several updates
            self._squares, self._step = {}, trainer.step
        scale = trainer.loss_scaler.scale if trainer.config.half_weights else 1.0
        for name, shard in trainer.parameter_shards.items() if is_logged else ():
            if shard.is_primary and (gradient := shard.gradient()) is not None:
                norm = gradient.to_dense().abs().float().norm().item()
                self._squares[name] = (norm / scale) ** 2

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if "train/grad_norm" not in metrics:
            return
        shards = {k: s for k, s in trainer.parameter_shards.items() if s.parameter.requires_grad}
        gradients = trainer.world.sum([self._squares.get(name, 0.0) for name in shards])
        weights = trainer.world.sum(
            [s.is_primary * s.weight().norm().item() ** 2 for s in shards.values()]
        )
        for name, gradient, weight in zip(shards, gradients, weights, strict=True):
            metrics[f"weight_norm/{name}"] = weight**0.5
            if 0 < sum(gradients) < math.inf:
                metrics[f"grad_norm/{name}"] = gradient**0.5


class Profiler(Callback):
    """Write a torch.profiler trace of steps `first` to `last`, a file for each rank."""

    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = first, last
        self._profile: torch.profiler.profile | None = None

    def on_start(self, trainer: Trainer) -> None:
        if not trainer.step < self.first <= (trainer.training_data.total_steps or self.first):
            notice(f"this launch does not take step {self.first}, so it profiles nothing.")
        self.on_step_end(trainer, False)

    def on_step_end(self, trainer: Trainer, updated: bool) -> None:
        if trainer.step == self.first - 1:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
        elif trainer.step == self.last:
            self.on_end(trainer)

    def on_end(self, trainer: Trainer) -> None:
        if self._profile:
            self._profile.stop()
            path = trainer.output_dir / "profile" / f"rank-{trainer.world.rank}.json"
            path.parent.mkdir(exist_ok=True)
            self._profile.export_chrome_trace(str(path))
            self._profile = None
            notify(f"Profile: {path}")
