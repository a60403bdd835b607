"""Run a task's evaluation and prediction over a dataset, with the weights as they are now."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from . import hugging_face
from .audits.model_audits import ModelAudits
from .audits.no_trace import keeping_attributes, reading_without_trace
from .audits.same_data import SameDataAudit
from .config import chosen_names
from .data.evaluation import EvalBatches, as_metrics
from .data.outputs import Outputs, concatenate
from .data.predictions import with_same_columns, written_to
from .distributed.signals import Signalled, StopSignal
from .distributed.world import World
from .engines.base import Engine
from .errors import TrainerError
from .messages import notice, notify, progress_bar, warn
from .metrics.media import Media
from .metrics.own_totals import keeping_totals, metrics_held_by
from .metrics.reporter import format_metrics
from .model.modes import modes_of, overrides_train, set_modes
from .model.precision import autocast_for
from .task import Task

T = TypeVar("T")
SampleFunction = Callable[[Any, Any], Mapping[str, Any]]
"""From the model and a batch to per-sample values, as `eval_step` is."""


class Evaluator:
    def __init__(self, task: Task, engine: Engine, audits: ModelAudits, media: Media) -> None:
        self.task, self.engine, self.audits, self.media = task, engine, audits, media
        self.world = engine.world
        self.stop_signal = StopSignal()
        self.around_evaluation: Callable[[], AbstractContextManager] = nullcontext
        """A training sets this, for an optimizer that has other weights to be evaluated."""
        self._audited_sets: set[str] = set()
        self._batches: EvalBatches | None = None
        """Those of the pass that is running."""
        self._minds_padding = False
        """Whether the task has shown that a repeated batch does not count in its metrics."""

    # Evaluation

    def evaluate(self) -> dict[str, float]:
        with self.around_evaluation():
            metrics = self._own_metrics()
        return _metrics_of_rank_0(metrics, self.world)

    def try_briefly(self) -> None:
        """So that a slip in the evaluation shows before any training. It leaves no trace."""
        config = self.task.config
        evaluates_at_once = config.eval_at_start and self.task.step == 0
        if not config.sanity_eval_batches or evaluates_at_once:
            return
        buffers = self.task.model_buffers.snapshot()
        with (
            self.engine.in_shards(checks_structure=True),
            self.audits.around_trial(),
            self.media.muted(),
            keeping_attributes([self.task]),
            # A library of metrics would warn about so few samples.
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                for dataset in self.task.eval_sets.values():
                    self._try_on(dataset)
            except Exception as error:
                error.add_note("This was the trial evaluation. To skip it: --sanity_eval_batches 0")
                raise
        self.task.model_buffers.go_back_to(buffers)

    def _try_on(self, dataset: Any) -> None:
        task, config = self.task, self.task.config
        if any(isinstance(each, Iterator) for each in [dataset, *_attributes_of(dataset)]):
            return  # It could not give the trial's samples again.

        def score(batches: EvalBatches) -> None:
            as_metrics(task.eval_loop(task.model, batches), "")

        def can_score(batches: EvalBatches) -> bool:
            try:
                score(batches)
            except Exception:
                if not batches.is_finished or "sanity_eval_batches" in chosen_names(config):
                    raise
                return False
            return True

        few = min(filter(None, (config.sanity_eval_batches, config.max_eval_batches)))
        with reading_without_trace(dataset):
            has_scored = self._pass_over(self._batches_of(dataset, "eval", None, few), can_score)
            # A metric may need all the samples, as one does that needs every class.
            if self.world.any(not has_scored):
                notice("the metrics fail on a few batches, so the whole evaluation is tried now.")
                most = config.max_eval_batches
                self._pass_over(self._batches_of(dataset, "eval", None, most), score)

    def gather(self, outputs: Iterable[Mapping[str, Any]], on_cpu: bool) -> Outputs:
        if self._batches is None:
            raise TrainerError("self.gather works only inside eval_loop.")
        gathered = self._batches.gather(outputs, on_cpu)
        self._minds_padding = True
        if hugging_face.transformers_model_in(self.task.model):
            return hugging_face.padded_on_demand(gathered)
        return gathered

    def is_padding(self) -> bool:
        if self._batches is None:
            return self.engine.is_padding or self.world.repeats_another_rank
        self._minds_padding = True
        return self._batches.is_at_padding() or self.world.repeats_another_rank

    def _own_metrics(self) -> dict[str, float]:
        metrics, most_batches = {}, self.task.config.max_eval_batches
        for name, dataset in self.task.eval_sets.items():
            batches = self._batches_of(dataset, "eval", most_batches=most_batches)
            if name not in self._audited_sets:
                self._audited_sets.add(name)
                batches.checking = SameDataAudit(dataset, "eval", self.world, self.task).checking
            models_loss = hugging_face.EvaluationLoss(self.task.model, batches)
            with models_loss.recording():
                result = self._pass_over(batches, partial(self.task.eval_loop, self.task.model))
            prefix = f"eval/{name}/" if name else "eval/"
            metrics.update(as_metrics(result, prefix))
            if (loss := models_loss.mean(self.world)) is not None:
                metrics.setdefault(f"{prefix}loss", loss)
            if batches.has_padding and not (self._minds_padding or metrics_held_by(self.task)):
                warn(
                    "a rank that runs out of batches repeats one, and a metric that keeps its own "
                    "totals counts those samples twice. Update it only `if not self.is_padding`, "
                    "or score the outputs of self.gather.",
                    once=True,
                )
        return metrics

    # Prediction

    def predict(self, dataset: Any, keep: bool) -> Outputs:
        task, path = self.task, self.task.run_folder.path / "predictions.csv"
        location = task.run_folder.location / path.name
        if path.exists():
            notice(f"replacing {location}. To keep it, use --init_from with another --output_dir.")

        def write(batches: EvalBatches) -> list[Outputs]:
            bar = progress_bar(iterable=batches, desc="predict", leave=False)
            shown = batches if bar is None else bar
            outputs = with_same_columns(
                batches.gather_latest(task.predict_step(task.model, batch)) for batch in shown
            )
            if self.world.is_main:
                outputs = written_to(path, outputs)
            return [each for each in outputs if keep]

        audit = SameDataAudit(dataset, "predict", self.world, task)
        audit.check_indexed()
        batches = self._batches_of(dataset, "predict")
        batches.checking = audit.checking
        kept = self._pass_over(batches, write)
        if report := self.world.on_main(partial(self._report_predictions, path)):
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

    # Any pass without gradients

    def run_over(self, dataset: Any, step: SampleFunction, batch_size: int | None) -> Outputs:
        if batch_size is not None and batch_size < 1:
            raise TrainerError(f"run_over needs a batch_size of at least 1, not {batch_size}.")
        if isinstance(dataset, Sized) and not len(dataset):
            raise TrainerError("run_over was given an empty dataset.")

        def work(batches: EvalBatches) -> Outputs:
            return batches.gather((step(self.task.model, batch) for batch in batches), on_cpu=True)

        return self._pass_over(self._batches_of(dataset, "eval", batch_size), work)

    def call(self, work: Callable[[], T]) -> T:
        """In eval mode, under autocast and without gradients."""
        model = self.task.model
        modes = modes_of(model)
        with self._around_mode_change():
            model.eval()
        try:
            result = self._call_model(work)
        except Exception:
            if self.world.size == 1:
                # The loop can still save the step, and must save it with the modes that it had.
                set_modes(model, modes)
            raise
        with self._around_mode_change():
            set_modes(model, modes)
        if isinstance(result, Signalled):
            raise result
        return result

    def _call_model(self, work: Callable[[], T]) -> T | Signalled:
        def until_signalled() -> T | Signalled:
            try:
                return work()
            except Signalled as stop:
                return stop  # An engine must come to the end of its call.

        autocast = autocast_for(self.task.config.precision, self.world.device)
        with torch.no_grad(), self.engine.in_shards(checks_structure=True), autocast():
            with self.audits.around_evaluation():
                result = self.engine.call_model(until_signalled)
            if not self.engine.has_gradients:
                # An evaluation may take gradients of its own, which no update must apply.
                self.engine.clear_gradients()
        return result

    def _around_mode_change(self) -> AbstractContextManager:
        """A module's own `train` may write to its weights, as one that folds in an adapter does."""
        if overrides_train(self.task.model):
            return self.engine.between_passes(sees_gradients=False)
        return nullcontext()

    def _batches_of(
        self, dataset: Any, split: str, size: int | None = None, most_batches: int | None = None
    ) -> EvalBatches:
        config = self.task.config
        size = size or config.eval_batch_size or config.micro_batch_size or config.global_batch_size
        world = dataclasses.replace(self.world, mesh=self.world.mesh.for_evaluation())
        return EvalBatches(
            dataset,
            hugging_face.collator_for(self.task.model, self.task.collator),
            config,
            world,
            split,
            place_batch=self.engine.place_batch,
            before_batch=self._stop_if_signalled,
            after_batch=self.engine.check_same_calls,
            around_padding=lambda: keeping_totals(metrics_held_by(self.task)),
            batch_size=size,
            most_batches=most_batches,
        )

    def _pass_over(self, batches: EvalBatches, work: Callable[[EvalBatches], T]) -> T:
        outer_batches, self._batches = self._batches, batches
        try:
            return self.call(partial(work, batches))
        finally:
            self._batches = outer_batches

    def _stop_if_signalled(self) -> None:
        if self.stop_signal.may_end_evaluation and self.world.any(self.stop_signal.received > 0):
            raise Signalled


def _attributes_of(dataset: object) -> Iterable[object]:
    return getattr(dataset, "__dict__", {}).values()


def _metrics_of_rank_0(metrics: dict[str, float], world: World) -> dict[str, float]:
    """Ranks that acted on different metrics would part ways, so all get the same."""
    first, *others = world.all_gather(metrics)
    for name, value in first.items():
        if not np.allclose([other.get(name, np.inf) for other in others], value, equal_nan=True):
            warn(
                f"{name} differs between ranks, so it covers rank 0's samples alone. Pass the "
                "outputs of eval_loop through self.gather."
            )
        elif not np.isfinite(value):
            warn(f"{name} is {value}.")
    return first
