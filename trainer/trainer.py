"""`Trainer`: what you call. task.py has what you override, and loop.py the training loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import build
from .audits.class_mistakes import check_config_class, check_hook_names
from .audits.same_export import audited_export
from .backends import BackendOfTheLaunch, engine_class_of
from .callbacks import Callback
from .callbacks.moving_average import MovingAverage
from .checkpoint.checkpointer import Checkpointer
from .config import TrainConfig, fill_in, with_setting
from .data.outputs import Outputs
from .data.sources import check_dataset
from .engines.base import Engine
from .errors import TrainerError
from .evaluate import Evaluator, SampleFunction
from .messages import messages_of_a_run, notice, notify
from .metrics import media
from .metrics.reporter import check_loggers, format_metrics
from .model.shards import Shard
from .run.export_mode import refuse_other_export, result_of, write_export_alone
from .run.find_weights import Weights, open_weights
from .run.folder import RunFolder
from .run.inference_results import label_predictions, write_evaluation
from .run.mirrored_folder import folder_for
from .run.process_state import keeping_process_state
from .run.settings import check_settings, is_untrained, lookup_in, merge_settings, weights_source
from .store.path import locate
from .store.session import store_session
from .task import Task
from .training import Training


class Trainer(Task):
    """Its own few private names are mangled, so that a helper of yours can have any name."""

    backend = BackendOfTheLaunch()

    __engine: Engine
    __evaluator: Evaluator
    __media: media.Media
    __latest_folder: RunFolder | None = None
    __has_trained = False

    def __init__(self, config: TrainConfig | None = None) -> None:
        self.config = self.config_class() if config is None else config
        self.callbacks = []

    def engine_class(self) -> type[Engine]:
        """Override this for a backend of your own."""
        return engine_class_of(self.backend)

    @classmethod
    def main(cls, tasks: Mapping[str, type["Trainer"]] | None = None) -> None:
        """Run from the command line. `--task` picks one of `tasks`, by default the first."""
        from .cli import main

        with store_session():  # One connection serves all that is read before the run.
            main(cls, tasks)

    def fit(self) -> dict[str, float]:
        """Train, or continue the run in `output_dir`. Returns the latest value of each metric."""
        if self.config.rewind_to is not None and self.config.resume_from:
            from .replay import rewind

            rewind(self)
        with self.__launch("train"):
            self.__choose_folder()
            with ExitStack() as cleanup:
                training = Training(self, self.__engine, self.__media, cleanup)
                training.open()
                self.__use_model(training.build())
                self.__has_trained = True
                training.start()
                training.run(self.__evaluator, self.run_evaluation)
            self.reporter.print_result(self.progress, training.is_complete)
        return self.progress.result()

    def evaluate(self, dataset: Any = None) -> dict[str, float]:
        """The metrics of the run's best checkpoint, or else its last. Before training: a baseline.

        `dataset` is what `build_dataset("eval")` could return, or a value for `eval_data`.
        """
        with self.__inference("eval", dataset) as (samples, weights):
            self.eval_sets = build.as_eval_sets(self, samples)
            if not self.eval_sets:
                raise TrainerError(
                    'There is nothing to evaluate: build_dataset("eval") returned None.'
                )
            if dataset is None:
                self.world.on_main(self.run_folder.require_writable)
            self.__load_model(weights)
            metrics = self.run_evaluation()
            notify(format_metrics(metrics))
            if dataset is None:  # eval.json is for the data that the settings name, and no other.
                write = partial(write_evaluation, self.run_folder, self.config, weights, metrics)
                self.world.on_main(write)
        return metrics

    def predict(self, keep: Any = True, dataset: Any = None) -> Outputs:
        """Write predictions.csv. Also returns its columns, unless `keep` is off to save memory.

        `dataset` is what `build_dataset("predict")` could return, or a value for `predict_data`.
        It may also be the only argument.
        """
        if not isinstance(keep, bool | int | None):
            keep, dataset = True, keep
        with self.__inference("predict", dataset) as (samples, weights):
            check_dataset(samples, "predict")
            self.world.on_main(self.run_folder.require_writable)
            self.__load_model(weights)
            outputs = self.__evaluator.predict(samples, keep)
            self.world.on_main(partial(label_predictions, self.run_folder, self.config, weights))
        return outputs

    def write_export(self) -> None:
        """Write export/ in `output_dir`, of the run's result or of the `init_from` weights."""
        with self.__launch("export"):
            weights = self.__open_trained_run(prepares_data=True)
            self.world.on_main(partial(refuse_other_export, self.run_folder, self.config, weights))
            build.build_dataset(self, "eval")  # The model may take its sizes from that.
            model = self.__load_model(weights).state
            result = result_of(weights, model)
            export = audited_export(self, result, model, self.__engine, self.__evaluator.call)
            with self.__engine.in_shards():
                write_export_alone(result, self.config, self.run_folder, model, export)
            self.run_folder.upload()
            notify(f"Export: {self.run_folder.location / 'export'}")

    def replay(self, step: int) -> None:
        """Write replay/step-N/samples.csv in `output_dir`, with the scores of a step's samples."""
        from .replay import replay

        replay(self, step)

    def preprocess(self) -> None:
        """Run `prepare_data` as training would, and nothing else. No run's folder is made."""
        with self.__launch("train"):
            build.prepare_task(self, weights=None, folder=None)

    # Inside a run

    def run_model(self, function: Callable[[Any], Any]) -> Any:
        """`function(model)`, as an evaluation would run it. Every rank must make the same calls."""
        return self.__evaluator.call(partial(function, self.model))

    def run_over(
        self, dataset: Any, step: SampleFunction, batch_size: int | None = None
    ) -> Outputs:
        """The per-sample values of `step(model, batch)` for all of `dataset`, in its order.

        It runs as an evaluation does, with the trainer's collator and by default its evaluation's
        batch size. Every rank must make the same call, and every rank gets all the values.
        """
        return self.__evaluator.run_over(dataset, step, batch_size)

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
        shards = self.__engine.whole.of_modules(modules or [self.model], recurse)
        with self.__engine.whole_weights(shards):
            yield

    def log_image(self, name: str, image: Any) -> None:
        """A tensor or an array, a batch of them as a grid, a PIL image or a matplotlib figure."""
        self.__log(media.write_image, name, image)

    def log_table(self, name: str, table: Any) -> None:
        """A dict of columns, a list of dicts or a DataFrame."""
        self.__log(media.write_table, name, table)

    def log_text(self, name: str, text: str) -> None:
        """These all go to the loggers and to the run's folder. Only rank 0's call counts."""
        self.__log(media.write_text, name, text)

    def log_html(self, name: str, page: str) -> None:
        """A whole page, as it is. Escape the texts that you put into it."""
        self.__log(media.write_html, name, page)

    def log_histograms(self, name: str, named: Mapping[str, Any]) -> None:
        """Of each tensor, or from each pair of counts and edges."""
        self.__log(media.write_histograms, name, named)

    @property
    def is_padding(self) -> bool:
        """Whether the batch in hand is a repeat, which only keeps this rank in step with others.

        Still call the model on it, but leave it out of any totals of your own.
        """
        return self.__evaluator.is_padding()

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def output_dir(self) -> Path:
        """Always local. If the setting is a URL, what you write here is mirrored there."""
        return self.run_folder.path

    @property
    def trained_shards(self) -> list[Shard]:
        return [shard for shard in self.parameter_shards.values() if shard.parameter.requires_grad]

    # How a launch begins

    @contextmanager
    def __launch(self, mode: str) -> Iterator[None]:
        """Merge the settings and meet the other ranks. Nothing that is set up here outlives it."""
        with (
            keeping_process_state(),
            messages_of_a_run(self.config.quiet),
            store_session(self.config.store_timeout) as store,
        ):
            self.__check_classes()
            engine_class = self.engine_class()
            device = engine_class.pick_device()
            self.config = merge_settings(
                self.config, mode, self.backend, device, self.__has_trained
            )
            store.timeout = self.config.store_timeout
            check_loggers(self.config.loggers)

            self.step, self.epoch, self.is_finishing = 0, 0, False
            self.callbacks = []
            self.__media = media.Media()
            self.__engine = build.start_engine(self, engine_class, device)
            yield

    @contextmanager
    def __inference(self, mode: str, dataset: Any) -> Iterator[tuple[Any, Weights | None]]:
        """Gives the samples to run on, and the weights. A baseline has none."""
        given_config = self.config
        is_path = isinstance(dataset, str | Path)
        with store_session(given_config.store_timeout):
            has_no_weights = is_untrained(given_config)
        is_baseline = has_no_weights and not self.__has_trained
        if is_path:
            self.config = with_setting(given_config, f"{mode}_data", str(dataset))
            dataset = None
        try:
            with self.__launch("train" if is_baseline else mode):
                weights = None
                if is_baseline:
                    self.__open_baseline()
                else:
                    weights = self.__open_trained_run(prepares_data=dataset is None)
                if dataset is None:
                    dataset = build.build_inference_dataset(self, mode)
                yield dataset, weights
                self.run_folder.upload()
        finally:
            # A path and a baseline's folder are for this call alone.
            if is_path or has_no_weights:
                self.config = given_config

    def __check_classes(self) -> None:
        check_config_class(type(self.config))
        check_hook_names(type(self), Task, Callback)
        if not isinstance(self.config, self.config_class):
            raise TrainerError(
                f"{type(self).__name__} needs a {self.config_class.__name__}, "
                f"not a {type(self.config).__name__}."
            )

    def __choose_folder(self) -> None:
        self.run_folder = folder_for(self.config, self.world, self.__latest_folder)
        self.__latest_folder = self.run_folder

    def __open_trained_run(self, prepares_data: bool) -> Weights:
        config, world = self.config, self.world
        setting = lookup_in(config)
        source = world.on_main(lambda: weights_source(setting))
        if source is None:
            raise TrainerError(
                f"--mode {config.mode} needs trained weights: give a run's --output_dir, or "
                "--init_from."
            )
        weights = open_weights(source, world, setting("use_best"))
        notify(f"Weights: {weights.path}")
        check_settings(config, weights)
        self.__choose_folder()
        self.run_folder.download()
        world.on_main(self.run_folder.note_early_results)
        self.checkpoints = Checkpointer(self.run_folder.checkpoints, config, world)
        if prepares_data:
            build.prepare_task(self, weights, self.run_folder)
        else:
            build.restore_task_state(self, weights)
        return weights

    def __open_baseline(self) -> None:
        if self.config.output_dir:
            fill_in(self.config, output_dir=str(locate(self.config.output_dir) / "baseline"))
        self.__choose_folder()
        self.run_folder.download()
        notice("nothing has been trained yet, so this is a baseline: the initial weights.")
        build.prepare_task(self, weights=None, folder=self.run_folder)
        # The model that training would begin with may take its sizes from the training data.
        build.build_dataset(self, "train")

    def __load_model(self, weights: Weights | None) -> build.PlacedModel:
        self.collator = self.build_collator()
        build.build_model(self, self.__engine)
        model = build.place_model(self, self.__engine, weights, trains=False)
        self.__use_model(model)
        if weights:
            model.state.load_weights(weights)
        if weights and self.config.use_ema:
            model.state.load_average(weights)
        model.audits.check_split_outputs(lambda module: self.export_probe(module, self.device))
        return model

    def __use_model(self, model: build.PlacedModel) -> None:
        self.__evaluator = Evaluator(self, self.__engine, model.audits, self.__media)

    def __log(self, write: Callable[..., media.Item], name: str, value: Any) -> None:
        if not self.world.is_main:
            return
        if any(
            isinstance(each, MovingAverage) and each.is_being_evaluated for each in self.callbacks
        ):
            name = f"ema/{name}"
        step = self.step if self.config.mode == "train" else self.config.mode
        self.__media.log(write, self.run_folder, name, step, value)
