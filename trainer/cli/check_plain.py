"""The plain loop of `--mode check`: the user's own program, on whole batches, without an engine.

The library only picks the samples, seeds the generators and keeps the logs, as in a real run.
"""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from ..audits.class_mistakes import takes_epoch_ends
from ..data.batching import Fetcher, GlobalBatch
from ..data.evaluation import EvalBatches, Outputs, as_metrics
from ..data.seeding import seed_generators
from ..data.sources import TrainingData
from ..distributed.world import World
from ..metrics.window import MetricWindow
from ..model.modes import modes_of, set_modes, start_training_mode
from ..model.precision import LossScaler, prepare_precision
from ..model.shards import Shard, note_owners
from ..optim.optimizers import by_name
from ..progress import Progress
from ..run.find_weights import open_weights
from ..run.folder import RunFolder
from ..store.path import locate
from ..task import Task, has_own_step
from .check_step import PlainStep, generator_states, noting_draws

UNSPLIT = 2**31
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
                outputs = list(outputs)
                loop.note_evaluation_draws()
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
            for batch in task.training_data.global_batches(task.progress, UNSPLIT):
                self._take_step(batch)
                if task.is_finishing:
                    break

    def call(self, hook: str, *args: Any) -> None:
        for callback in self.task.callbacks:
            if hook != "on_epoch_end" or takes_epoch_ends(callback):
                getattr(callback, hook)(self.task, *args)

    def evaluate(self) -> dict[str, float]:
        task, modes, metrics = self.task, modes_of(self.task.model), {}
        task.model.eval()
        for name, dataset in task.eval_sets.items():
            self.eval_batches = EvalBatches(dataset, task.collator, self.config, task.world, "eval")
            self._has_looked_for_draws = False
            with torch.no_grad():
                result = task.eval_loop(task.model, self.eval_batches)
            metrics.update(as_metrics(result, f"eval/{name}/" if name else "eval/"))
            self.note_evaluation_draws()
        set_modes(task.model, modes)
        return metrics

    def _build(self) -> None:
        task, config, seed = self.task, self.config, self.config.seed
        weights = config.init_from and open_weights(locate(config.init_from), task.world)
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

        total = task.training_data.total_steps
        self.schedules = {
            k: task.build_scheduler(v, total) for k, v in by_name(task.optimizer).items()
        }
        self.intervals = dict.fromkeys(self.schedules, 0)
        task.loss_scaler = LossScaler(enabled=False)
        task.metric_window = MetricWindow(task.world, task.training_data.lengths, None)
        task.progress = Progress()
        task.callbacks = list(task.build_callbacks())

    def _take_step(self, batch: GlobalBatch) -> None:
        task = self.task
        task.step, task.epoch = batch.step, batch.epoch
        task.progress.advance(batch.ends_epoch, batch.stream_state)
        task.metric_window.begin_step(batch)
        step: Any = PlainStep(task, self._load(batch), self.draws)
        if has_own_step(task):
            task.train_batch(step)
        else:
            step.backward(task.training_step)
            step.update()
        self.call("on_step_end", step.updated)
        if batch.ends_epoch:
            self.call("on_epoch_end")

        metrics = task.metric_window.flush(task.optimizer, 0)
        self.call("on_log", metrics)
        if task.eval_sets and (task.is_finishing or batch.step == self.config.max_steps):
            scores = self.evaluate()
            self.call("on_evaluate", scores)
            self.call("on_log", scores)
            metrics |= scores
        task.progress.metrics.update(metrics)
        for name, schedule in self.schedules.items():
            schedule = schedule if isinstance(schedule, Mapping) else {"scheduler": schedule}
            is_due = (
                batch.ends_epoch if schedule.get("interval") == "epoch" else name in step.applied
            )
            self.intervals[name] += is_due
            if is_due and self.intervals[name] % schedule.get("frequency", 1) == 0:
                _step_scheduler(schedule["scheduler"], schedule.get("monitor"), metrics)

    def _load(self, batch: GlobalBatch) -> Any:
        fetcher, (samples,) = self.task.train_fetcher, batch.micro_batches
        if has_own_step(self.task):  # which may see the order
            samples = batch.unsorted or samples
        if hasattr(fetcher.dataset, "set_epoch") and fetcher.epoch != batch.epoch:
            fetcher.dataset.set_epoch(batch.epoch)
        fetcher.epoch = batch.epoch
        seed_generators(self.config.seed, "train", batch.step, 0)
        with noting_draws(self.draws, "the dataset"):
            if hasattr(fetcher.dataset, "__getitems__"):
                samples = fetcher.dataset.__getitems__(samples)
            elif not fetcher.is_stream:
                samples = [fetcher.dataset[index] for index in samples]
        with noting_draws(self.draws, "the collator"):
            return fetcher.collate(samples)

    def note_evaluation_draws(self) -> None:
        """The batches seed the generators, so see whether they have moved since the last did."""
        if self._has_looked_for_draws:
            return
        after, self._has_looked_for_draws = generator_states(), True
        seed_generators(self.config.seed, "eval", "step", len(self.eval_batches.rows) - 1)
        if generator_states() != after:
            self.draws.add("the evaluation")


def _step_scheduler(scheduler: Any, monitor: str | None, metrics: dict[str, float]) -> None:
    if scheduler is None:
        return
    if not (monitor and set(inspect.signature(scheduler.step).parameters) - {"epoch"}):
        scheduler.step()
    elif monitor in metrics:
        scheduler.step(metrics[monitor])
