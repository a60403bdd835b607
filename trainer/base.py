"""The one training loop. task.py has what you override; this file ends with what a backend does."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from . import cli, inference, startup
from .batching import Collator, Fetcher, MicroBatch, Plan, load, to_device, weigh
from .buffers import Buffers
from .callbacks import Callback
from .checkpoints import Checkpoints
from .config import TrainConfig
from .errors import Interrupted, notify
from .evaluation import Outputs, Pass, as_metrics
from .precision import LossScaler, autocast
from .progress import Progress
from .reporting import Reporter
from .run_folder import RunFolder
from .schedulers import Schedule
from .seeding import seed_generators
from .shards import Shard
from .signals import StopSignal
from .sources import TrainingData
from .task import Task
from .window import MetricWindow
from .world import World


class Trainer(Task):
    backend: ClassVar[str]

    # startup.py fills these in, in this order.
    world: World
    run_folder: RunFolder
    checkpoints: Checkpoints
    collator: Collator
    train_fetcher: Fetcher
    training_data: TrainingData
    eval_sets: dict[str, Any]
    model: nn.Module
    optimizer: torch.optim.Optimizer
    parameter_shards: dict[str, Shard]
    trained_shards: list[Shard]
    model_buffers: Buffers
    lr_schedule: Schedule
    loss_scaler: LossScaler
    metric_window: MetricWindow
    progress: Progress
    callbacks: list[Callback]
    reporter: Reporter

    def __init__(self, config: TrainConfig | None = None) -> None:
        self.config = self.config_class() if config is None else config
        self.step = 0
        """The global batch in hand, from 1."""
        self.epoch = 0
        self.is_finishing = False
        """A callback sets this, on every rank, to complete the run after this step."""
        self.needs_initial_weights = True
        """False where `build_model` may use `empty_parameters()`, as rank 0 sends the weights."""
        self._stop_signal = StopSignal()
        self._has_every_setting = False  # or else inference fills in those of the saved run

    @classmethod
    def main(cls, tasks: Mapping[str, type[Trainer]] | None = None) -> None:
        """Run from the command line. `--task` picks one of `tasks`, by default the first."""
        cli.main(cls, tasks)

    def fit(self) -> dict[str, float]:
        """Train, or continue the run in `output_dir`. Returns the latest value of each metric."""
        with ExitStack() as cleanup:
            if startup.start_training(self, cleanup):
                cleanup.enter_context(self._stop_signal)
                self._train()
            self.checkpoints.wait()
            if self._is_complete():
                self.checkpoints.write_final_weights()
        self.reporter.print_result(self.progress, self._is_complete())
        return dict(self.progress.metrics)

    def evaluate(self) -> dict[str, float]:
        """The metrics of the run's best checkpoint, or else its last."""
        return inference.evaluate(self)

    def predict(self, keep: bool = True) -> Outputs:
        """Write predictions.csv. Also returns its columns, unless `keep` is off to save memory."""
        return inference.predict(self, keep)

    def preprocess(self) -> None:
        """Run `prepare_data` as training would, and nothing else. No run's folder is made."""
        startup.join_world(self, "train")
        startup.prepare_task(self, None)

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def output_dir(self) -> Path:
        return self.run_folder.path

    # The loop

    def _train(self) -> None:
        config, progress = self.config, self.progress
        loss_weight = self.loss_weight if self._overrides("loss_weight") else None
        if config.eval_at_start and progress.step == 0:
            self._log(self._evaluate())

        plans = self.training_data.plans(progress, config.micro_batch_size)
        with closing(load(plans, self.train_fetcher, self.world, config.num_workers)) as steps:
            for plan, batches in steps:
                self.step, self.epoch = plan.step, plan.epoch
                progress.advance(plan.ends_epoch, plan.stream_state)
                self.metric_window.begin_step(plan)

                micro_batches, total = weigh(
                    plan, batches, loss_weight, self.train_fetcher, self.world
                )
                updated = self._take_step(micro_batches, total)
                signalled, save_is_overdue = self._count_votes()
                for callback in self.callbacks:
                    callback.on_step_end(self, updated)

                self.reporter.advance()
                self._log_and_evaluate(plan)
                self.lr_schedule.advance(updated, plan.ends_epoch)

                complete = self._is_complete()
                stopping = complete or signalled or plan.step == config.stop_at_step
                if stopping or save_is_overdue or self.checkpoints.is_due(plan):
                    self.checkpoints.save(wait=stopping)
                if signalled and not complete:
                    notify(f"Stopped by a signal and saved at step {plan.step}.")
                    raise Interrupted(128 + (self._stop_signal.received or 15))
                if stopping:
                    return
                self.metric_window.end_step()

    def _take_step(self, micro_batches: list[MicroBatch], total_weight: float) -> bool:
        """Apply one global batch, or drop it whole. Every rank reaches the same verdict."""
        problem: str | None = "it has no targets"
        overflowed = False
        if micro_batches:
            self.model_buffers.remember()
            self._accumulate(micro_batches, total_weight)
            objections = [callback.before_update(self) for callback in self.callbacks]
            problem = next(filter(None, objections), None)
            gradient_norm = self._update(allowed=problem is None)
            if problem is None:
                overflowed = self.loss_scaler.update(math.isfinite(gradient_norm))
                if not math.isfinite(gradient_norm):
                    problem = "its loss or gradient is not finite"

        if problem is None:
            self.model_buffers.synchronize()
            self.metric_window.keep_step(gradient_norm)
            self.progress.bad_steps_in_a_row = 0
        else:
            if micro_batches:
                self.model_buffers.restore()
            self.progress.count_dropped_step(problem, self.config.max_bad_steps, routine=overflowed)
        return problem is None

    def _accumulate(self, micro_batches: list[MicroBatch], total_weight: float) -> None:
        """Sum this rank's gradients, and average them over the ranks."""
        for micro in micro_batches:
            step = partial(self.training_step, self.model)
            compute_loss = partial(self._weighted_loss, step, micro, total_weight)
            self._forward_backward(compute_loss, is_last=micro is micro_batches[-1])

    def _run_on(self, step: Callable[[Any], Any], micro: MicroBatch) -> Any:
        seed_generators(self.config.seed, "step", self.step, micro.index, device=self.device)
        self.model_buffers.is_filler = micro.weight == 0
        with autocast(self.config.precision, self.device):
            return step(to_device(micro.batch, self.device))

    def _weighted_loss(
        self, step: Callable[[Any], Any], micro: MicroBatch, total_weight: float
    ) -> torch.Tensor:
        loss = self.metric_window.record(self._run_on(step, micro), micro.weight)
        # Backends average over the data-parallel ranks, but the shares must add up.
        share = micro.weight / total_weight * self.world.data_size * self.loss_scaler.scale
        # A loss that is not finite spoils its gradient, so all ranks hear of it at no extra cost.
        return loss * (loss.detach() * 0).add_(share)

    def _log_and_evaluate(self, plan: Plan) -> None:
        every = self.config.eval_every
        if plan.step % self.config.log_every == 0 or self._is_complete():
            self._log(self.metric_window.flush(self.optimizer, self.progress.skipped_steps))
        is_due = plan.ends_epoch if every is None else every > 0 and plan.step % every == 0
        if self.eval_sets and (is_due or self._is_complete()):
            with self.metric_window.paused():
                self._log(self._evaluate())
            if self.is_finishing:
                self._log(self.metric_window.flush(self.optimizer, self.progress.skipped_steps))

    def _log(self, metrics: dict[str, float]) -> None:
        if not metrics:
            return
        for callback in self.callbacks:
            callback.on_log(self, metrics)
        self.reporter.log(self.step, self.epoch, metrics)
        self.progress.metrics.update(metrics)
        self.lr_schedule.observe(metrics)
        if self.config.monitor in metrics and self.step > 0:
            self.progress.consider_best(metrics[self.config.monitor], self.config.monitor_mode)
        startup.check_monitors(self, metrics)

    def _evaluate(self) -> dict[str, float]:
        metrics = self.run_evaluation()
        for callback in self.callbacks:
            callback.on_evaluate(self, metrics)
        return metrics

    def run_evaluation(self) -> dict[str, float]:
        """Run `eval_loop` over each evaluation set, with the weights as they are now."""
        metrics: dict[str, float] = {}
        for name, dataset in self.eval_sets.items():
            with self._reading(dataset, "eval") as batches:
                result = self._with_weights(partial(self.eval_loop, self.model, batches))
            metrics.update(as_metrics(result, f"eval/{name}/" if name else "eval/"))
        return inference.agree_on(metrics, self.world)

    @contextmanager
    def _reading(self, dataset: Any, split: str) -> Iterator[Pass]:
        self._pass = Pass(dataset, self.collator, self.config, self._readers(), split)
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                yield self._pass
        finally:
            for module, mode in modes.items():
                module.training = mode
            self._pass = None

    def _is_complete(self) -> bool:
        return self.is_finishing or self.training_data.is_complete(self.step, self.progress.epoch)

    def _votes(self) -> list[float]:
        """What only this rank may know: that a signal came, and that the clock calls for a save."""
        return [float(self._stop_signal.received > 0), float(self.checkpoints.is_overdue())]

    # What a backend overrides. The defaults are those of one process.

    @abstractmethod
    def _join(self) -> World:
        """Check this backend's settings, pick the device and meet the other ranks."""

    def _shards_model(self) -> bool:
        """Whether a rank holds only a part of the weights."""
        return False

    @abstractmethod
    def _wrap(self, blocks: list[nn.Module]) -> dict[str, Shard]:
        """Place `self.model` and `self.optimizer`, and say where each parameter now lives."""

    def _forward_backward(self, compute_loss: Callable[[], torch.Tensor], is_last: bool) -> None:
        compute_loss().backward()

    def _update(self, allowed: bool) -> float:
        """Clip and step, if allowed and finite. Clears the gradients and returns their norm."""
        gradients = [shard.gradient() for shard in self.trained_shards]
        norm = self._gradient_norm(gradients) / self.loss_scaler.scale
        if allowed and math.isfinite(norm):
            clip = min(1.0, (self.config.max_grad_norm or math.inf) / (norm + 1e-6))
            if clip < 1 or self.loss_scaler.scale != 1:
                torch._foreach_mul_(gradients, clip / self.loss_scaler.scale)
            self._step_optimizer()
        for shard in self.trained_shards:
            shard.clear_gradient()
        return norm

    def _gradient_norm(self, gradients: list[torch.Tensor]) -> float:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))).item()

    def _step_optimizer(self) -> None:
        self.optimizer.step()
        self._publish_weights()

    def _publish_weights(self) -> None:
        """Bring the weights that the model computes with up to date with the masters."""
        if self.config.half_weights:
            for shard in self.trained_shards:
                shard.publish()

    def _count_votes(self) -> list[bool]:
        """Which of `_votes()` any rank has cast."""
        return [total > 0 for total in self.world.sum(self._votes())]

    def _with_weights(self, work: Callable[[], Any]) -> Any:
        """Run code that calls the model outside training."""
        with autocast(self.config.precision, self.device):
            return work()

    def _readers(self) -> World:
        """The world as an evaluation deals its batches."""
        return self.world
