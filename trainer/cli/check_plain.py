"""The plain loop of `--mode check`: the user's own program, on whole batches, without an engine.

The library only picks the samples, seeds the generators and keeps the logs, as in a real run.
"""

import inspect
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..checkpoint.run_folder import RunFolder
from ..checkpoint.search import open_weights
from ..data.batching import Fetcher, GlobalBatch
from ..data.evaluation import EvalBatches, Outputs, as_metrics
from ..data.seeding import seed_generators
from ..data.sources import TrainingData
from ..errors import TrainerError
from ..metrics.window import MetricWindow
from ..model.modes import modes_of, set_modes, start_training_mode
from ..model.precision import prepare_precision
from ..model.shards import Shard, note_owners
from ..progress import Progress
from ..task import Task, has_own_step, overrides
from ..world import World

WHOLE_BATCH = 2**31
"""A micro-batch size that splits no batch, whatever the sampler."""
CPU = torch.device("cpu")


class PlainLoop:
    def __init__(self, trainer_class: type[Task], config: Any, draws: set[str]) -> None:
        """`draws` is filled with the parts of the program that draw random numbers."""
        loop = self

        class Plain(trainer_class):  # type: ignore[valid-type, misc]
            is_padding = False

            def whole_weights(self, *modules: Any, recurse: bool = True) -> AbstractContextManager:
                return nullcontext()

            def run_evaluation(self) -> dict[str, float]:
                return loop.evaluate()

            def gather(self, outputs: Iterable[Any], on_cpu: bool = True) -> Outputs:
                return loop.eval_batches.gather(outputs, on_cpu)

        self.task: Any = Plain(config)
        self.config, self.draws = config, draws

    def fit(self) -> None:
        task = self.task
        with ExitStack() as cleanup:
            task.world = World(CPU)
            task.run_folder = RunFolder.claim(self.config, task.world, cleanup)
            self._build()
            self.call("on_start")
            cleanup.callback(self.call, "on_end")
            for batch in task.training_data.global_batches(task.progress, WHOLE_BATCH):
                self._take_step(batch)
                if task.is_finishing:
                    break

    def call(self, hook: str, *args: Any) -> list[Any]:
        return [getattr(callback, hook)(self.task, *args) for callback in self.task.callbacks]

    def evaluate(self) -> dict[str, float]:
        task, modes, metrics = self.task, modes_of(self.task.model), {}
        task.model.eval()
        for name, dataset in task.eval_sets.items():
            self.eval_batches = EvalBatches(dataset, task.collator, self.config, task.world, "eval")
            with torch.no_grad():
                result = task.eval_loop(task.model, self.eval_batches)
            metrics.update(as_metrics(result, f"eval/{name}/" if name else "eval/"))
            if self._evaluation_drew():
                self.draws.add("the evaluation")
        set_modes(task.model, modes)
        return metrics

    @contextmanager
    def noting_draws(self, part: str) -> Iterator[None]:
        before = _generator_states()
        yield
        if _generator_states() != before:
            self.draws.add(part)

    def _build(self) -> None:
        task, config, seed = self.task, self.config, self.config.seed
        weights = config.init_from and open_weights(Path(config.init_from).expanduser(), task.world)
        if weights and weights.task_state:
            task.load_task_state(weights.task_state)
        seed_generators(seed, "prepare")
        task.prepare_data()
        seed_generators(seed, "dataset", "train")
        dataset = task.build_dataset("train")
        seed_generators(seed, "dataset", "eval")
        sets = task.build_dataset("eval")
        task.eval_sets = sets if isinstance(sets, Mapping) else {} if sets is None else {"": sets}
        task.collator = task.build_collator()
        task.train_fetcher = Fetcher(dataset, task.collator, seed, "train")
        task.training_data = TrainingData(dataset, task.build_sampler, config)

        seed_generators(seed, "model")
        torch.manual_seed(seed)
        task.model = model = task.build_model()
        start_training_mode(model)
        prepare_precision(model, config, CPU)
        task.optimizer = task.build_optimizer(model)
        if weights:
            saved = {name: weights.read("model", name) for name in weights.shapes("model")}
            model.load_state_dict(saved, strict=False)
        task.parameter_shards = {name: Shard(p, p, True) for name, p in model.named_parameters()}
        note_owners(model, task.parameter_shards)

        self.schedule = task.build_scheduler(task.optimizer, task.training_data.total_steps) or {}
        self.intervals = 0
        task.metric_window = MetricWindow(task.world, task.training_data.lengths, None)
        task.progress = Progress()
        task.callbacks = list(task.build_callbacks())

    def _take_step(self, batch: GlobalBatch) -> None:
        task = self.task
        task.step, task.epoch = batch.step, batch.epoch
        task.progress.advance(batch.ends_epoch, batch.stream_state)
        task.metric_window.begin_step(batch)
        step: Any = PlainStep(self, self._load(batch))
        if has_own_step(task):
            task.train_batch(step)
        else:
            step.backward(task.training_step)
            step.update()
        self.call("on_step_end", step.updated)

        metrics = task.metric_window.flush(task.optimizer, 0)
        self.call("on_log", metrics)
        if task.eval_sets and (task.is_finishing or batch.step == self.config.max_steps):
            scores = self.evaluate()
            self.call("on_evaluate", scores)
            self.call("on_log", scores)
            metrics |= scores
        task.progress.metrics.update(metrics)
        if batch.ends_epoch if self.schedule.get("interval") == "epoch" else step.updated:
            self._step_scheduler(metrics)

    def _load(self, batch: GlobalBatch) -> Any:
        fetcher, (samples,) = self.task.train_fetcher, batch.micro_batches
        if hasattr(fetcher.dataset, "set_epoch") and fetcher.epoch != batch.epoch:
            fetcher.dataset.set_epoch(batch.epoch)
        fetcher.epoch = batch.epoch
        seed_generators(self.config.seed, "train", batch.step, 0)
        with self.noting_draws("the dataset"):
            if hasattr(fetcher.dataset, "__getitems__"):
                samples = fetcher.dataset.__getitems__(samples)
            elif not fetcher.is_stream:
                samples = [fetcher.dataset[index] for index in samples]
        with self.noting_draws("the collator"):
            return fetcher.collate(samples)

    def _step_scheduler(self, metrics: dict[str, float]) -> None:
        self.intervals += 1
        if self.schedule and self.intervals % self.schedule.get("frequency", 1) == 0:
            scheduler, monitor = self.schedule["scheduler"], self.schedule.get("monitor")
            if not (monitor and set(inspect.signature(scheduler.step).parameters) - {"epoch"}):
                scheduler.step()
            elif monitor in metrics:
                scheduler.step(metrics[monitor])

    def _evaluation_drew(self) -> bool:
        """The batches seed the generators, so see whether they have moved since the last did."""
        after = _generator_states()
        seed_generators(self.config.seed, "eval", "step", len(self.eval_batches.rows) - 1)
        return _generator_states() != after


class PlainStep:
    """Stands in for `Step`."""

    def __init__(self, loop: PlainLoop, batch: Any) -> None:
        self.updated = False
        self._loop, self._task, self._batch = loop, loop.task, batch
        self._has_targets = not overrides(loop.task, "loss_weight") or loop.task.loss_weight(batch)

    def backward(self, loss_fn: Callable[[Any, Any], Any]) -> None:
        if not self._has_targets:
            return
        task = self._task
        seed_generators(task.config.seed, "step", task.step, 0)
        with self._loop.noting_draws("the model or its loss"):
            result = loss_fn(task.model, self._batch)
        task.metric_window.record(result, 1)
        (result["loss"] if isinstance(result, Mapping) else result).backward()

    def update(self) -> bool:
        if not self._has_targets:
            return False
        task, optimizer = self._task, self._task.optimizer
        seed_generators(task.config.seed, "update", task.step)
        is_refused = any(self._loop.call("before_update"))
        held = [p for group in optimizer.param_groups for p in group["params"]]
        norm = nn.utils.get_total_norm([p.grad.to_dense() for p in held if p.grad is not None])
        is_applied = not is_refused and task.metric_window.new_losses_are_finite()
        if is_applied := is_applied and bool(norm.isfinite()):
            if task.config.max_grad_norm:
                nn.utils.clip_grads_with_norm_(held, task.config.max_grad_norm, norm)
            optimizer.step()
            task.metric_window.keep_step(norm.item())
        task.model.zero_grad()
        self.updated |= is_applied
        return is_applied

    def __getattr__(self, name: str) -> Any:
        raise TrainerError(f"the plain loop has no step.{name}.")


def _generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
