"""Calls a task's `build_*` methods in order, and puts what they make among the run's parts."""

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from .audits.class_mistakes import check_config_class, check_hook_names
from .audits.unused_flags import watching_flags
from .callbacks import Callback, CallbackStates, Hooks
from .checkpoint.checkpointer import Checkpointer
from .checkpoint.fingerprints import fingerprint_dataset, refuse_changes
from .checkpoint.format import Checkpoint
from .checkpoint.model_state import ModelNames, ModelState
from .checkpoint.optimizer_state import OptimizerState, check_same_optimizers, stored_name
from .config import UNSPLIT, default_settings, mark_derived, stored_settings, validate
from .config.limits import check_limits
from .data.batching import Fetcher
from .data.seeding import seed_generators
from .data.sources import TrainingData, check_dataset
from .engines.base import Engine
from .engines.deterministic import (
    Conditions,
    OrderedWindow,
    default_micro_batch_size,
    deterministic,
)
from .errors import TrainerError
from .messages import notice, notify
from .metrics.media import forget_after
from .metrics.reporter import Reporter, check_loggers
from .metrics.window import MetricWindow
from .model.blocks import checkpoint_activations, compile_blocks, find_blocks
from .model.buffers import Buffers
from .model.float8 import train_in_float8
from .model.layout import Splitting
from .model.modes import start_training_mode
from .model.precision import LossScaler, allow_tf32, choose_precision, prepare_precision
from .model.structure import check_model
from .model.sync_batch_norm import SyncBatchNorm
from .old_run import Run
from .optim.optimizers import check_optimizers
from .optim.schedulers import Schedule
from .progress import Progress
from .run.cooldown import begin_cooldown
from .run.find_weights import Weights, find_resume_point, open_weights
from .run.idle_settings import report_idle_settings
from .run.micro_batch_search import find_micro_batch_size, refuse_if_unsearchable
from .run.mirrored_folder import folder_for
from .run.resuming import check_best, has_work_left, is_finished_by_callback
from .run.settings import inherit, peek_saved, report_inherited, weights_source
from .run.speed_advice import report_unused_speed
from .run.summary import print_summary
from .store.client import allow_outages
from .store.downloads import copy_in_use, forget_copies, local_copy
from .store.path import locate
from .task import Task, has_own_step, overrides


class Builder:
    def __init__(self, task: Task, run: Run, backend: str, engine_class: type[Engine]) -> None:
        self.task, self.run, self.backend, self.engine_class = task, run, backend, engine_class
        self.hooks = Hooks(task, lambda: run.callbacks, lambda g: run.engine.between_passes(g))

    def for_training(self, cleanup: ExitStack) -> bool:
        """Get ready for the next step. Returns whether there is one to take."""
        self.join("train")
        run, config, world = self.run, self.run.config, self.run.world
        self._choose_folder()
        run.run_folder.lock(config, world, cleanup)
        run.checkpoints = Checkpointer(run.run_folder.checkpoints, config, world)
        cleanup.callback(run.checkpoints.close)
        checkpoint = find_resume_point(run.run_folder.checkpoints, config, world)
        weights: Weights | None = checkpoint
        if checkpoint:
            self._inherit_settings(checkpoint)
            refuse_changes(checkpoint, stored_settings(config))
        else:
            world.on_main(run.run_folder.clear_task_files)
            if config.init_from:
                weights = open_weights(locate(config.init_from), world)
        self._choose_micro_batch_size(checkpoint)
        if config.scheduler == "cooldown":
            begin_cooldown(config, checkpoint)

        self._build_training_data(weights, checkpoint)
        if self._finds_size:
            refuse_if_unsearchable(run)
        self.build_model(weights, for_training=True)
        if checkpoint and "model" in checkpoint.state:
            self.model_state.load_state_dict(checkpoint.state["model"])
        if weights:
            self.model_state.load_weights(weights)
        self._build_training_state(checkpoint)

        run.reporter = Reporter(
            config, world, run.run_folder, run.step, self._total_steps, self.task.build_loggers
        )
        has_work = has_work_left(run, checkpoint)
        if has_work and self._finds_size:
            loss_weight = self.task.loss_weight if overrides(self.task, "loss_weight") else None
            config.micro_batch_size = find_micro_batch_size(
                run, self.task.training_step, loss_weight
            )
        is_branch = checkpoint is not None and checkpoint.path.parent != run.checkpoints.root
        if has_work or is_branch:
            awaits_evaluation = bool(run.progress.before_evaluation)
            world.on_main(lambda: run.run_folder.begin(config, run.step, awaits_evaluation))
            world.on_main(lambda: forget_after(run.run_folder, run.step))
        elif run.is_complete and not config.resume_from:
            world.on_main(lambda: run.run_folder.forget_unsaved_extension(run.step))
            world.on_main(lambda: forget_after(run.run_folder, run.step))
        if is_branch and (not has_work or run.progress.best_step):
            run.checkpoints.save(wait=True)  # so that this folder holds a whole run of its own
        if not has_work:
            return False
        report_idle_settings(run, self.backend)
        print_summary(run, type(self.task).__name__, self.backend, checkpoint)
        report_unused_speed(run)
        cleanup.enter_context(run.reporter)
        run.media.send_to(run.reporter.log_media)
        cleanup.callback(run.media.send_to, None)
        cleanup.push(self.hooks.end)
        return True

    def for_evaluation(self, dataset: Any = None, is_baseline: bool = False) -> None:
        weights = self._open_run("eval", is_baseline)
        with self._watching_flags("build_dataset", ("eval_data",) * (dataset is None)):
            if not is_baseline:
                self._prepare_inference(weights, dataset)
            self.run.eval_sets = self.build_eval_sets(dataset)
        if not self.run.eval_sets:
            raise TrainerError('There is nothing to evaluate: build_dataset("eval") returned None.')
        self._load_model(weights)

    def for_prediction(self, dataset: Any = None, is_baseline: bool = False) -> Any:
        """Returns the dataset."""
        weights = self._open_run("predict", is_baseline)
        with self._watching_flags("build_dataset", ("predict_data",) * (dataset is None)):
            if not is_baseline:
                self._prepare_inference(weights, dataset)
            dataset = self.build_dataset("predict") if dataset is None else dataset
        check_dataset(dataset, "predict")
        self._load_model(weights)
        return dataset

    # The steps that all modes share

    def join(self, mode: Any) -> None:
        task, run = self.task, self.run
        check_config_class(cast(Any, type(run.config)))
        check_hook_names(type(task), Task, Callback)
        if not isinstance(run.config, task.config_class):
            raise TrainerError(
                f"{type(task).__name__} needs a {task.config_class.__name__}, "
                f"not a {type(run.config).__name__}."
            )
        # A copy, because what is worked out for this run must not leak into the caller's next one.
        config = run.config = copy.copy(run.config)
        mark_derived(config)
        config.mode = mode
        if mode != "train" and hasattr(run, "progress"):  # this object has just trained
            config.overwrite, config.stop_at_step = False, None
            config.init_from = config.resume_from = None
        # Already now, as the engine is made from them before it can verify a checkpoint.
        if saved := peek_saved(partial(getattr, config)):
            inherit(config, saved, self.backend)
        self._finds_size = config.micro_batch_size == "auto"
        if self._finds_size:  # until then as if unset, and only training has anything to find
            stored = saved.stored_settings if saved and mode != "train" else {}
            config.micro_batch_size = stored.get("micro_batch_size")
        choose_precision(config, self.backend != "cpu" and torch.cuda.is_available())
        allow_tf32(config.tf32)
        if config.debug:
            config.num_workers, config.timeout = 0, 24 * 3600.0
            config.loggers = [name for name in config.loggers if name != "wandb"]
        check_limits(config)
        validate(config, self.backend)
        allow_outages(config.store_timeout)
        forget_copies()
        check_loggers(config.loggers)
        run.step, run.epoch, run.is_finishing, run.callbacks = 0, 0, False, []
        run.has_own_step, run.launched_at = has_own_step(task), time.monotonic()
        ways = ("tensor_parallel_plan", "pipeline_layers", "pipeline_loss")
        splitting = Splitting(
            type(task).__name__,
            **{name: getattr(task, name) for name in ways if overrides(task, name)},
            has_own_train_batch=run.has_own_step,
        )
        is_exact = config.deterministic and mode == "train"  # an evaluation is so anyway
        engine_class = deterministic(self.engine_class) if is_exact else self.engine_class
        run.engine = engine_class(config, splitting)
        run.world = run.engine.world

    def prepare_task(self, weights: Weights | None) -> None:
        if weights and weights.task_state:
            self.task.load_task_state(weights.task_state)
        seed_generators(self.run.config.seed, "prepare")
        self.run.world.on_main(self.task.prepare_data)
        if hasattr(self.run, "run_folder"):  # `preprocess` makes none
            self.run.run_folder.share()

    def build_dataset(self, split: str) -> Any:
        seed_generators(self.run.config.seed, "dataset", split)
        return self.task.build_dataset(split)

    def build_eval_sets(self, given: Any = None) -> dict[str, Any]:
        task, built = self.task, self.build_dataset("eval") if given is None else given
        sets = dict(built) if isinstance(built, Mapping) else {} if built is None else {"": built}
        for dataset in sets.values():
            check_dataset(dataset, "eval")
        if sets and not (overrides(task, "eval_step") or overrides(task, "eval_loop")):
            raise TrainerError(
                f"{type(task).__name__} must define eval_step or eval_loop, or return None from "
                'build_dataset("eval").'
            )
        return sets

    def build_model(self, weights: Weights | None, for_training: bool) -> None:
        task, run, config, world = self.task, self.run, self.run.config, self.run.world
        run.needs_initial_weights = world.is_main or not run.engine.shards_model
        seed_generators(config.seed, "model")
        # The seed itself, so that a plain loop can start from the same weights.
        torch.manual_seed(config.seed)
        # A download may outlast --timeout, and may fail on the one rank that loads the weights.
        world.on_every_rank(lambda: setattr(run, "model", task.build_model()))
        model = run.model
        if not isinstance(model, nn.Module):
            raise TrainerError(f"build_model returned {type(model).__name__}, not an nn.Module.")
        check_model(model)
        start_training_mode(model)
        names = ModelNames(model, task.base_parameters(model), world)
        if weights:
            names.check_fits(weights)
        prepare_precision(model, config, world.device)

        if for_training:
            with self._watching_flags("build_optimizer"):
                run.optimizer = check_optimizers(task.build_optimizer(model), model)
        else:
            run.optimizer = torch.optim.SGD(model.parameters())
        blocks, engine = find_blocks(model, config.blocks), run.engine
        if config.sync_batch_norm:
            SyncBatchNorm(
                world, lambda: engine.is_in_micro_batch, lambda: engine.is_padding
            ).attach(model)
        if config.fp8 and for_training:
            train_in_float8(blocks, world.device)
        if config.compile:
            dynamic = True if for_training and run.training_data.is_ragged else None
            compile_blocks(model, blocks, config.compile_backend, config.compile_mode, dynamic)
        if config.activation_checkpointing and for_training:
            checkpoint_activations(model, blocks)
        run.model_buffers = Buffers(model, world, config.sync_batch_norm)
        run.parameter_shards = engine.start(model, blocks, run.optimizers)
        run.model_buffers.synchronize()
        self.model_state = ModelState(model, names, run.parameter_shards, run.model_buffers)

    def _choose_folder(self) -> None:
        run = self.run
        run.run_folder = folder_for(run.config, run.world, getattr(run, "run_folder", None))

    def _inherit_settings(self, weights: Weights) -> None:
        inherit(self.run.config, weights, self.backend)
        validate(self.run.config, self.backend)
        report_inherited(self.run.config, weights)

    @contextmanager
    def _watching_flags(self, method: str, only: tuple[str, ...] | None = None) -> Iterator[None]:
        config = self.run.config
        try:
            with watching_flags(config, method, only) as self.run.config:
                yield
        finally:
            self.run.config = config

    # Training

    def _choose_micro_batch_size(self, checkpoint: Checkpoint | None) -> None:
        config = self.run.config
        keeps_size = checkpoint and not config.sync_batch_norm  # which wants one on each rank
        saved = checkpoint.settings["micro_batch_size"] if checkpoint and keeps_size else None
        was_found = bool(
            checkpoint and saved and checkpoint.state.get("micro_batch_size_was_found")
        )
        keeps_found = was_found and config.micro_batch_size in (None, saved)
        self._size_is_found = self._finds_size or keeps_found
        self._finds_size &= not keeps_found
        even_share = -(-config.global_batch_size // self.run.world.data_size)
        if config.deterministic and not (config.micro_batch_size or saved):
            even_share = default_micro_batch_size(config)
        config.micro_batch_size = config.micro_batch_size or saved or even_share
        if not config.global_batch_tokens and config.micro_batch_size != UNSPLIT:
            config.micro_batch_size = min(config.micro_batch_size, config.global_batch_size)

    def _build_training_data(self, weights: Weights | None, checkpoint: Checkpoint | None) -> None:
        task, run, config = self.task, self.run, self.run.config
        with self._watching_flags("build_dataset", ("train_data", "eval_data")):
            self.prepare_task(weights)
            dataset = self.build_dataset("train")
            check_dataset(dataset, "train")
            run.eval_sets = self.build_eval_sets()
        source = config.train_data
        if source and run.world.on_main(lambda: copy_in_use(source) != source):
            source = local_copy(source)  # perhaps only `prepare_data` has asked for it
        self._fingerprint = fingerprint = fingerprint_dataset(dataset, source)
        if any(other != fingerprint for other in run.world.on_every_rank(lambda: fingerprint)):
            raise TrainerError(
                "The ranks built different train datasets. Each must build the whole of it, in one "
                "order (beware of sets and unseeded generators): the trainer assigns the samples. "
                "If they are in fact the same, give the dataset a `fingerprint` string."
            )
        if checkpoint:
            refuse_changes(checkpoint, stored_settings(config), fingerprint)
        eval_source = config.eval_data and copy_in_use(config.eval_data)
        self._eval_fingerprints = run.world.on_main(
            lambda: {k: fingerprint_dataset(v, eval_source) for k, v in run.eval_sets.items()}
        )
        run.collator = task.build_collator()
        run.train_fetcher = Fetcher(dataset, run.collator, config.seed, "train")
        if run.train_fetcher.is_stream and overrides(task, "build_sampler"):
            raise TrainerError("build_sampler cannot apply to a stream, which has no indices.")
        with self._watching_flags("build_sampler"):
            run.training_data = TrainingData(dataset, task.build_sampler, run.config)
        self._total_steps = run.training_data.total_steps

    def _build_training_state(self, checkpoint: Checkpoint | None) -> None:
        task, run, config = self.task, self.run, self.run.config
        with self._watching_flags("build_scheduler"):
            schedules = {
                name: Schedule(task.build_scheduler(optimizer, self._total_steps), optimizer)
                for name, optimizer in run.optimizers.items()
            }
        run.lr_schedule = schedules.get("", schedules)
        run.loss_scaler = LossScaler(enabled=config.precision == "fp16")
        flops = task.flops_per_token(run.model)
        window: Any = partial(OrderedWindow, run.engine) if config.deterministic else MetricWindow
        run.metric_window = window(run.world, run.training_data.lengths, flops, config.peak_flops)
        run.progress = Progress()
        run.callbacks = list(task.build_callbacks())
        for callback in run.callbacks:
            check_hook_names(cast(Any, type(callback)), Callback, Task)
        for wanted in Task.build_callbacks(task):
            if not any(isinstance(callback, type(wanted)) for callback in run.callbacks):
                raise TrainerError(
                    f"The flags ask for {type(wanted).__name__}, but build_callbacks leaves it "
                    "out. Return [*super().build_callbacks(), ...]."
                )

        optimizers = {
            name: OptimizerState(masters, name, partial(lambda k: run.optimizers.get(k), name))
            for name, masters in run.engine.masters.items()
        }
        conditions = Conditions(run.engine, run.model_buffers, lambda: run.step)
        run.checkpoints.track(
            run.progress,
            {
                "model": self.model_state,
                "forward_writes": run.engine.writes,
                **{stored_name("schedule", name): each for name, each in schedules.items()},
                **{optimizer.label: optimizer for optimizer in optimizers.values()},
                "loss_scale": run.loss_scaler,
                "window": run.metric_window,
                "callbacks": CallbackStates(lambda: run.callbacks, run.parameter_shards),
                **({"deterministic": conditions} if config.deterministic else {}),
            },
            self._facts,
            lambda: self.model_state.trained_names,
            run.engine.at_rest,
            run.run_folder.note_saved,
        )
        if checkpoint:
            check_same_optimizers(checkpoint, run.optimizers)
            run.checkpoints.restore(checkpoint)
            run.step, run.epoch = run.progress.step, run.progress.epoch
            check_best(run, checkpoint, self._eval_fingerprints)
        with self.model_state.starting():
            self.hooks.call("on_start")
        for name, optimizer in optimizers.items():
            optimizer.restore_added_groups()
            if optimizer.was_replaced:
                schedules[name].let_go()
        run.run_folder.is_on_trial = any([config.monitor, *(s.monitor for s in schedules.values())])

    def _facts(self) -> dict[str, Any]:
        names, settings = self.model_state.names, stored_settings(self.run.config)
        defaults = default_settings(type(self.run.config))
        return {
            "settings": settings,
            "left_at_default": [name for name in settings if settings[name] == defaults[name]],
            "micro_batch_size_was_found": self._size_is_found,
            "eval_sets": self._eval_fingerprints,
            "dataset": self._fingerprint,
            "task": self.task.task_state(),
            "tied": {alias: name for alias, name in names.aliases.items() if alias != name},
            "base_fingerprint": names.base_fingerprint,
            "finished_by_callback": is_finished_by_callback(self.run),
            "run_id": self.run.run_folder.info["id"],
        }

    # Evaluation and prediction

    def _open_run(self, mode: str, is_baseline: bool) -> Weights | None:
        if is_baseline:
            self._open_baseline()
            return None
        self.join(mode)
        run, config = self.run, self.run.config
        source = run.world.on_main(lambda: weights_source(partial(getattr, config)))
        if source is None:
            raise TrainerError(
                f"--mode {mode} needs trained weights: give a run's --output_dir, or --init_from."
            )
        weights = open_weights(source, run.world)
        notify(f"Weights: {weights.path}")
        self._inherit_settings(weights)
        self._choose_folder()
        run.run_folder.download()
        run.world.on_main(run.run_folder.note_early_results)
        run.checkpoints = Checkpointer(run.run_folder.checkpoints, config, run.world)
        return weights

    def _open_baseline(self) -> None:
        """The model that training would begin with, which may take its sizes from the data."""
        self.join("train")
        run, config = self.run, self.run.config
        config.output_dir = config.output_dir and str(locate(config.output_dir) / "baseline")
        self._choose_folder()
        run.run_folder.download()
        notice("nothing has been trained yet, so this is a baseline: the initial weights.")
        self.prepare_task(None)
        self.build_dataset("train")

    def _prepare_inference(self, weights: Weights | None, dataset: Any) -> None:
        if dataset is None:
            self.prepare_task(weights)
        elif weights and weights.task_state:  # there is no data to prepare
            self.task.load_task_state(weights.task_state)

    def _load_model(self, weights: Weights | None) -> None:
        self.run.collator = self.task.build_collator()
        self.build_model(weights, for_training=False)
        if weights is None:
            return
        self.model_state.load_weights(weights)
        if self.run.config.use_ema and weights.path.is_dir():
            if not weights.shapes("ema"):
                raise TrainerError(f"--use_ema: {weights.path} was trained without --ema_decay.")
            self.model_state.load_weights(weights, "ema")
        elif self.run.config.use_ema and weights.stored_settings.get("use_ema") is False:
            raise TrainerError(
                f"--use_ema: {weights.path} holds the plain weights. Give the run's folder."
            )
