"""Run a task's evaluation and prediction over a dataset, with the weights as they are now."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .audits.class_mistakes import has_updated_metrics
from .data.evaluation import EvalBatches, Outputs, as_metrics, concatenate
from .data.predictions import with_same_columns, written_to
from .distributed.world import World
from .errors import TrainerError
from .messages import notice, notify, progress_bar, warn
from .metrics.reporter import format_metrics, json_line
from .model.modes import modes_of, overrides_train, set_modes
from .old_run import Run
from .store.atomic import replacing
from .task import Task


class Signalled(BaseException):
    """Ends an evaluation on every rank. A user's `except Exception` must not swallow it."""


class Evaluator:
    def __init__(self, task: Task, run: Run) -> None:
        self.task, self.run = task, run
        self._batches: EvalBatches | None = None
        self._minds_padding = self._has_gathered = self._has_warned = False

    def evaluate(self) -> dict[str, float]:
        return agree_on(self._own_metrics(self.run.config), self.run.world)

    def try_briefly(self) -> None:
        """So that a slip in the evaluation shows before any training. It leaves no trace."""
        run, config = self.run, copy.copy(self.run.config)
        if not config.sanity_eval_batches or (config.eval_at_start and run.step == 0):
            return
        config.max_eval_batches = min(
            config.sanity_eval_batches, config.max_eval_batches or math.inf
        )
        buffers, run.media.is_muted = run.model_buffers.snapshot(), True
        with run.engine.at_rest(), run.engine.writes.undone(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about too few samples, from a library of metrics
            try:
                self._own_metrics(config)
            except Exception as error:
                error.add_note("This was the trial evaluation. To skip it: --sanity_eval_batches 0")
                raise
            finally:
                run.media.is_muted = False
        run.model_buffers.go_back_to(buffers)

    def _own_metrics(self, config: Any) -> dict[str, float]:
        metrics, work = {}, partial(self.task.eval_loop, self.run.model)
        for name, dataset in self.run.eval_sets.items():
            result = self._pass_over(dataset, "eval", work, config)
            metrics.update(as_metrics(result, f"eval/{name}/" if name else "eval/"))
        return metrics

    def run_over(
        self, dataset: Any, step: Callable[[Any, Any], Mapping[str, Any]], batch_size: int | None
    ) -> Outputs:
        if batch_size is not None and batch_size < 1:
            raise TrainerError(f"run_over needs a batch_size of at least 1, not {batch_size}.")
        if isinstance(dataset, Sized) and not len(dataset):
            raise TrainerError("run_over was given an empty dataset.")
        run, config = self.run, copy.copy(self.run.config)
        config.max_eval_batches = None
        config.eval_batch_size = batch_size or config.eval_batch_size
        world = run.engine.evaluation_world()
        batches = EvalBatches(dataset, run.collator, config, world, "eval", self._stop_if_signalled)

        def work() -> Outputs:
            return batches.gather((step(run.model, batch) for batch in batches), on_cpu=True)

        outer_batches, self._batches = self._batches, batches  # `is_padding` reads them
        try:
            return self.call(work)
        finally:
            self._batches = outer_batches

    def report(self, metrics: dict[str, float], is_the_runs: bool) -> None:
        """eval.json is for the evaluation data that the settings name, and no other."""

        def write() -> None:
            with replacing(self.run.run_folder.path / "eval.json") as path:
                path.write_text(json_line(metrics))

        notify(format_metrics(metrics))
        if is_the_runs:
            self.run.world.on_main(write)

    def predict(self, dataset: Any, keep: bool) -> Outputs:
        task, run, path = self.task, self.run, self.run.run_folder.path / "predictions.csv"
        location = run.run_folder.location / path.name
        if path.exists():
            notice(f"replacing {location}. To keep it, use --init_from with another --output_dir.")

        def write(batches: EvalBatches) -> list[Outputs]:
            bar = progress_bar(iterable=batches, desc="predict", leave=False)
            shown = batches if bar is None else bar
            outputs = with_same_columns(
                batches.gather_latest(task.predict_step(run.model, batch)) for batch in shown
            )
            outputs = written_to(path, outputs) if run.world.is_main else outputs
            return [each for each in outputs if keep]

        kept = self._pass_over(dataset, "predict", write, run.config)
        if report := run.world.on_main(partial(self._report_predictions, path)):
            notify(format_metrics({f"predict/{name}": value for name, value in report.items()}))
        notify(f"Predictions: {location}")
        return concatenate(kept) if keep else {}

    def _report_predictions(self, path: Path) -> dict[str, float]:
        written = path.stat().st_ino
        report = dict(self.task.report_predictions(path))
        if path.stat().st_ino == written:
            return report
        warn(f"another prediction has replaced {path}. Give each its own --output_dir.")
        return {}

    def gather(self, outputs: Iterable[Mapping[str, Any]], on_cpu: bool) -> Outputs:
        if self._batches is None:
            raise TrainerError("self.gather works only inside eval_loop.")
        gathered = self._batches.gather(outputs, on_cpu)
        self._has_gathered = not has_updated_metrics(self.task, self.run.model)
        return gathered

    def is_padding(self) -> bool:
        if self._batches is None:
            return self.run.model_buffers.is_padding or self.run.world.tensor_rank > 0
        self._minds_padding = True
        return self._batches.rows[-1:] == [None] or self.run.world.tensor_rank > 0

    def _warn_of_counted_padding(self, batches: EvalBatches) -> None:
        if batches.has_padding and not (
            self._has_gathered or self._minds_padding or self._has_warned
        ):
            warn(
                "a rank that runs out of batches repeats one, and a metric that keeps its "
                "own totals counts those samples twice. Update it only `if not self.is_padding`, "
                "or score the outputs of self.gather."
            )
            self._has_warned = True

    def _pass_over(
        self, dataset: Any, split: str, work: Callable[[EvalBatches], Any], config: Any
    ) -> Any:
        world = self.run.engine.evaluation_world()
        batches = self._batches = EvalBatches(
            dataset, self.run.collator, config, world, split, self._stop_if_signalled
        )
        try:
            result = self.call(partial(work, batches))
        finally:
            self._batches = None
        if split == "eval":
            self._warn_of_counted_padding(batches)
        return result

    def call(self, work: Callable[[], Any]) -> Any:
        """In eval mode, under autocast and without gradients."""
        run, engine, model = self.run, self.run.engine, self.run.model

        def until_signalled() -> Any:
            try:
                return work()
            except Signalled as stop:  # an engine must come to the end of its call
                return stop

        # A module's own `train` may write to its weights, as one that folds in an adapter does.
        watching = partial(engine.between_passes, False) if overrides_train(model) else nullcontext
        modes = modes_of(model)
        with watching():
            model.eval()
        try:
            with torch.no_grad(), engine.evaluating():
                result = engine.call_model(until_signalled)
        except Exception:
            if run.world.size == 1:  # the loop can still save the step, with the modes that it had
                set_modes(model, modes)
            raise
        with watching():
            set_modes(model, modes)
        if isinstance(result, Signalled):
            raise result
        return result

    def _stop_if_signalled(self) -> None:
        if self.run.may_stop_evaluation and self.run.is_signalled():
            raise Signalled


def agree_on(metrics: dict[str, float], world: World) -> dict[str, float]:
    """Rank 0's metrics. Ranks that acted on different ones would part ways."""
    first, *others = world.all_gather(metrics)
    for name, value in first.items():
        if not np.allclose([other.get(name, np.inf) for other in others], value, equal_nan=True):
            warn(
                f"{name} differs between ranks, so it covers rank 0's samples alone. "
                "Pass the outputs of eval_loop through self.gather."
            )
        elif not np.isfinite(value):
            warn(f"{name} is {value}.")
    return first
