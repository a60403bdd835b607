"""`Trainer`: what you call. task.py has what you override, and loop.py the training loop."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from . import cli
from .build import Builder
from .callbacks import MovingAverage
from .config import TrainConfig, with_setting
from .data.evaluation import Outputs
from .engines.base import Engine
from .evaluate import Evaluator
from .loop import Loop
from .messages import messages_of_a_run
from .metrics.media import write_histograms, write_html, write_image, write_table, write_text
from .model.shards import Shard
from .old_run import Run
from .run.final_weights import write_final_model
from .run.process_state import keeping_process_state
from .run.settings import is_untrained
from .step import Step
from .task import Task, has_own_step, overrides


class _Part:
    """One of the run's parts, shown as an attribute of the trainer as soon as it exists."""

    def __init__(self, name: str = "", *until_then: Any) -> None:
        self.name, self.until_then = name, until_then

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        if trainer is None:
            return self.until_then[0] if self.until_then else self
        return getattr(trainer._Trainer__run, self.name, *self.until_then)

    def __set__(self, trainer: Any, value: Any) -> None:
        setattr(trainer._Trainer__run, self.name, value)


class Trainer(Task):
    """Its own few private names are mangled, so that a helper of yours can have any name."""

    backend: ClassVar[str]

    config: Any = _Part()
    step = _Part()
    """The global batch in hand, from 1."""
    epoch = _Part()
    is_finishing = _Part()
    """A callback sets this, on every rank, to complete the run after this step."""
    needs_initial_weights = _Part()
    """False where `build_model` may use `empty_parameters()`, as rank 0 sends the weights."""
    world = _Part()
    run_folder = _Part()
    checkpoints = _Part()
    eval_sets = _Part()
    collator = _Part()
    train_fetcher = _Part()
    training_data = _Part()
    model = _Part()
    optimizer = _Part()
    model_buffers = _Part()
    parameter_shards = _Part()
    lr_schedule = _Part()
    loss_scaler = _Part()
    metric_window = _Part()
    progress = _Part()
    callbacks = _Part()
    reporter = _Part()
    updating_optimizer = _Part()
    """In `before_update`, the name of the optimizer that is about to step, if it has one."""

    def __init_subclass__(cls) -> None:
        """A declaration such as `model = None` must not hide the part for good."""
        super().__init_subclass__()
        for name in (name for name, part in vars(Trainer).items() if isinstance(part, _Part)):
            if not hasattr(declared := inspect.getattr_static(cls, name), "__get__"):
                setattr(cls, name, _Part(name, declared))

    def __init__(self, config: TrainConfig | None = None) -> None:
        self.config = self.config_class() if config is None else config

    @abstractmethod
    def engine_class(self) -> type[Engine]:
        """The backend. trainers.py has a subclass for each."""

    @classmethod
    def main(cls, tasks: Mapping[str, type["Trainer"]] | None = None) -> None:
        """Run from the command line. `--task` picks one of `tasks`, by default the first."""
        cli.main(cls, tasks)

    def fit(self) -> dict[str, float]:
        """Train, or continue the run in `output_dir`. Returns the latest value of each metric."""
        run, builder = self.__run, self.__builder()
        loss_weight = self.loss_weight if overrides(self, "loss_weight") else None

        def watched_train_batch(step: Step) -> None:
            with run.engine.between_passes(sees_gradients=True):
                self.train_batch(step)

        train_batch = watched_train_batch if has_own_step(self) else partial(Task.train_batch, self)
        with keeping_process_state(), messages_of_a_run(run.config.quiet):
            with ExitStack() as cleanup:
                if builder.for_training(cleanup):
                    self.__evaluator.try_briefly()
                    run.metric_window.start_clock()
                    cleanup.enter_context(run.stop_signal)
                    Loop(run, builder.hooks, train_batch, loss_weight, self.run_evaluation).train()
                run.checkpoints.wait()
                if run.is_complete:
                    write_final_model(run, self, builder.model_state)
            run.reporter.print_result(run.progress, run.is_complete)
        return run.progress.result()

    def evaluate(self, dataset: Any = None) -> dict[str, float]:
        """The metrics of the run's best checkpoint, or else its last. Before training: a baseline.

        `dataset` is what `build_dataset("eval")` could return, or a value for `eval_data`.
        """
        with self.__inference("eval_data", dataset) as (samples, is_baseline):
            self.__builder().for_evaluation(samples, is_baseline)
            metrics = self.run_evaluation()
            self.__evaluator.report(metrics, is_the_runs=dataset is None)
        return metrics

    def predict(self, keep: Any = True, dataset: Any = None) -> Outputs:
        """Write predictions.csv. Also returns its columns, unless `keep` is off to save memory.

        `dataset` is what `build_dataset("predict")` could return, or a value for `predict_data`.
        """
        if not isinstance(keep, bool | int | None):  # predict(dataset)
            keep, dataset = True, keep
        with self.__inference("predict_data", dataset) as (samples, is_baseline):
            samples = self.__builder().for_prediction(samples, is_baseline)
            return self.__evaluator.predict(samples, keep)

    def preprocess(self) -> None:
        """Run `prepare_data` as training would, and nothing else. No run's folder is made."""
        with keeping_process_state(), messages_of_a_run(self.config.quiet):
            builder = self.__builder()
            builder.join("train")
            builder.prepare_task(None)

    def log_image(self, name: str, image: Any) -> None:
        """A tensor or an array, a batch of them as a grid, a PIL image or a matplotlib figure."""
        self.__log(write_image, name, image)

    def log_table(self, name: str, table: Any) -> None:
        """A dict of columns, a list of dicts or a DataFrame."""
        self.__log(write_table, name, table)

    def log_text(self, name: str, text: str) -> None:
        """These all go to the loggers and to the run's folder. Only rank 0's call counts."""
        self.__log(write_text, name, text)

    def log_html(self, name: str, page: str) -> None:
        """A whole page, as it is. Escape the texts that you put into it."""
        self.__log(write_html, name, page)

    def log_histograms(self, name: str, named: Mapping[str, Any]) -> None:
        """Of each tensor, or from each pair of counts and edges."""
        self.__log(write_histograms, name, named)

    def run_model(self, function: Callable[[Any], Any]) -> Any:
        """`function(model)`, as an evaluation would run it. Every rank must make the same calls."""
        return self.__evaluator.call(partial(function, self.__run.model))

    def run_evaluation(self) -> dict[str, float]:
        """Run `eval_loop` over each evaluation set, with the weights as they are now."""
        return self.__evaluator.evaluate()

    def gather(self, outputs: Iterable[Mapping[str, Any]], on_cpu: bool = True) -> Outputs:
        """From one output per batch to all ranks' outputs: each sample once, in dataset order."""
        return self.__evaluator.gather(outputs, on_cpu)

    @contextmanager
    def whole_weights(self, *modules: nn.Module, recurse: bool = True) -> Iterator[None]:
        """Inside, these modules' weights and gradients are whole, and what is written is kept.

        Every rank must enter it. Without modules, it is for the whole model.
        """
        engine = self.__run.engine
        shards = engine.whole.of_modules(modules or [self.__run.model], recurse)
        with engine.whole_weights(shards):
            yield

    @property
    def is_padding(self) -> bool:
        """Whether the batch in hand is a repeat, which only keeps this rank in step with others.

        Still call the model on it, but leave it out of any totals of your own.
        """
        return self.__evaluator.is_padding()

    @property
    def device(self) -> torch.device:
        return self.__run.world.device

    @property
    def output_dir(self) -> Path:
        """Always local. If the setting is a URL, what you write here is mirrored there."""
        return self.__run.run_folder.path

    @property
    def trained_shards(self) -> list[Shard]:
        return [shard for shard in self.__run.parameter_shards.values() if shard.is_trained_here]

    @cached_property
    def __run(self) -> Run:
        return Run()

    @cached_property
    def __evaluator(self) -> Evaluator:
        return Evaluator(self, self.__run)

    def __log(self, write: Callable[..., Any], name: str, value: Any) -> None:
        run = self.__run
        if run.world.is_main:
            step = run.step if run.config.mode == "train" else run.config.mode
            if any(isinstance(each, MovingAverage) and each.is_in_model for each in run.callbacks):
                name = f"ema/{name}"
            run.media.log(write, run.run_folder, name, step, value)

    @contextmanager
    def __inference(self, setting: str, dataset: Any) -> Iterator[tuple[Any, bool]]:
        """A path stands for a setting. Neither it nor a baseline may change a later call."""
        run, config = self.__run, self.__run.config
        is_path, is_baseline = isinstance(dataset, str | Path), is_untrained(config)
        if is_path:
            run.config = with_setting(config, setting, str(dataset))
        try:
            with keeping_process_state(), messages_of_a_run(config.quiet):
                yield None if is_path else dataset, is_baseline and not hasattr(run, "progress")
                run.run_folder.upload()
        finally:
            if is_path or is_baseline:
                run.config = config

    def __builder(self) -> Builder:
        return Builder(self, self.__run, self.backend, self.engine_class())
