"""One launch of a training, from top to bottom: find the start, build, restore, loop, finish.

This file only hands each part what it needs. loop.py has the loop itself.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from . import build, hugging_face
from .audits.initial_weights import check_initial_settings
from .audits.late_writes import refusing_writes
from .audits.lightning_hooks import check_lightning_modules
from .audits.same_data import SameDataAudit
from .audits.same_export import audited_export
from .audits.split_loss import SplitLossAudit
from .audits.trial_losses import TrialTools
from .audits.unused_flags import report_unused_flags
from .callbacks import CallbackStates, Hooks
from .checkpoint.checkpointer import Checkpointer, Stateful
from .checkpoint.format import Checkpoint
from .checkpoint.optimizer_state import OptimizerState, check_same_optimizers, stored_name
from .config import default_settings, export_settings, fill_in, stored_settings
from .data.loss_weights import LossWeight
from .data.sources import SampledSource
from .data.streams import StreamSource
from .distributed.signals import StopSignal
from .engines.base import Engine
from .evaluate import Evaluator
from .loop import Loop
from .losses.denominators import Estimates
from .messages import notice
from .metrics.media import Media, forget_after
from .metrics.reporter import Reporter
from .metrics.window import MetricWindow
from .model.precision import LossScaler, autocast_for
from .model.sync_batch_norm import has_batch_norm
from .optim.masters import AllMasters
from .optim.optimizers import by_name
from .progress import Progress
from .run import branches
from .run.final_weights import check_was_trained, choose_result, write_result
from .run.find_weights import Weights, find_resume_point, open_weights
from .run.guarded_evaluation import GuardedEvaluation
from .run.history import Phase
from .run.idle_settings import report_idle_settings
from .run.inheritance import InitialSettings
from .run.logbook import Logbook
from .run.micro_batch_size import plan_micro_batches
from .run.optimizer_modes import OptimizerModes
from .run.resuming import check_best, has_work_left, is_finished_by_callback
from .run.settings import check_settings
from .run.summary import print_summary
from .run.task_files import TaskFiles
from .step import Step, StepTools
from .store.path import locate
from .task import Task, overrides
from .update import DeviceNumbers, Updater, global_norm


class Training:
    """`Trainer.fit` calls `open`, `build`, `start` and `run`, in that order."""

    def __init__(self, task: Task, engine: Engine, media: Media, cleanup: ExitStack) -> None:
        self.task, self.engine, self.media, self.cleanup = task, engine, media, cleanup
        self.config, self.world = task.config, task.world
        self.launched_at = time.monotonic()
        self.hooks = Hooks(task, engine)
        self.has_own_step = overrides(task, "train_batch")
        self.loss_weight: LossWeight | None = None
        if overrides(task, "loss_weight"):
            self.loss_weight = task.loss_weight

    def open(self) -> None:
        """Lock the run's folder, and find the checkpoint or the weights to start from."""
        config, world, folder = self.config, self.world, self.task.run_folder
        folder.lock(config, world, self.cleanup)
        self.task.checkpoints = Checkpointer(folder.checkpoints, config, world)
        self.cleanup.callback(self.task.checkpoints.close)

        self.checkpoint: Checkpoint | None = find_resume_point(folder.checkpoints, config, world)
        self.weights: Weights | None = self.checkpoint
        if not self.checkpoint:
            world.on_main(partial(branches.refuse_unfinished_rewind, config, folder.location))
            world.on_main(folder.clear_task_files)
        if config.init_from and not self.checkpoint:
            self.weights = open_weights(locate(config.init_from), world)
            check_settings(config, InitialSettings.of(self.weights, type(config)))
        else:
            check_settings(config, self.checkpoint)
        self.micro_batches = plan_micro_batches(config, self.checkpoint, world.data_size)
        fill_in(config, micro_batch_size=self.micro_batches.size)

    def build(self) -> build.PlacedModel:
        """The data, and then the model with its saved weights."""
        task = self.task
        dataset, self.fingerprints = build.build_datasets(task, self.weights, self.checkpoint)
        self.has_new_data = branches.takes_new_data(self.config, self.checkpoint)
        branches.refuse_changed_dataset(self.checkpoint, self.config, self.fingerprints.train)
        build.build_batching(task, dataset)
        branches.follow_data(
            self.checkpoint, self.config, task.training_data, self.fingerprints.train
        )
        self.data_audit = SameDataAudit(dataset, "train", self.world, task)
        if self.micro_batches.needs_search:
            from .micro_batch_search import refuse_if_unsearchable

            refuse_if_unsearchable(self.config, self.has_own_step, task.train_fetcher.is_stream)

        build.build_model(task, self.engine)
        task.train_fetcher.collate = hugging_face.collator_for(task.model, task.collator)
        self._plan_batch_norm()
        self.model = build.place_model(task, self.engine, self.weights, trains=True)
        self.masters = AllMasters(task, self.engine.shards, self.engine.whole, self.world)
        self.optimizer_modes = OptimizerModes(self.masters, self.engine)
        if self.checkpoint:
            # This comes before the weights, as an unfrozen parameter may need a wider master.
            self.model.state.load_state_dict(self.checkpoint.state["model"])
        elif self.weights:
            check_initial_settings(task, self.weights)
        if self.weights:
            self.model.state.load_weights(self.weights)
        return self.model

    def start(self) -> None:
        """Build all that has state, restore that state, and start the callbacks."""
        task, config = self.task, self.config
        self.schedules = build.build_schedules(task)
        self._report_unused_flags()
        task.loss_scaler = LossScaler(enabled=config.precision == "fp16")
        flops = task.flops_per_token(task.model)
        lengths = task.training_data.lengths
        task.metric_window = MetricWindow(self.world, lengths, flops, config.peak_flops)
        task.progress = Progress()
        self.denominator_estimates = Estimates(is_fp16=task.loss_scaler.enabled)
        build.build_callbacks(task)
        check_lightning_modules(task, self.cleanup)

        optimizers = {name: OptimizerState(self.masters, name) for name in self.masters}
        task.checkpoints.track(
            task.progress,
            parts=self._stateful_parts(optimizers),
            facts=self._facts,
            model=self.model.state,
            around_save=self._around_save,
            on_saved=task.run_folder.note_saved,
        )
        if self.checkpoint:
            self._restore(self.checkpoint)

        with self.model.state.starting():
            self.hooks.call("on_start")
        for name, optimizer in optimizers.items():
            optimizer.restore_added_groups()
            if optimizer.was_replaced:
                self.schedules[name].stop_driving()
        self.optimizer_modes.train()

    def run(self, evaluator: Evaluator, evaluate: Callable[[], dict[str, float]]) -> None:
        """Take the steps that are left, and write the final weights if the run is complete."""
        task, config = self.task, self.config
        evaluator.around_evaluation = self.optimizer_modes.evaluating
        total_steps = task.training_data.total_steps
        task.reporter = Reporter(
            config, self.world, task.run_folder, task.step, total_steps, task.build_loggers
        )
        branches.check_length(config, self.has_new_data and self.is_complete, total_steps)
        has_work = has_work_left(
            config,
            self.checkpoint,
            task,
            task.progress,
            task.training_data,
            task.train_fetcher,
            task.run_folder,
            task.callbacks,
        )
        if has_work and self.micro_batches.needs_search:
            fill_in(config, micro_batch_size=self._search_micro_batch_size())
        self._update_folder(has_work)
        if has_work:
            self._introduce()
            self._start_logging()
            self._find_place_in_stream()
            evaluator.try_briefly()
            task.metric_window.start_clock()
            self._make_loop(evaluate, self.cleanup.enter_context(evaluator.stop_signal)).train()

        task.checkpoints.wait()
        if has_work:
            self.world.on_main(partial(task.run_folder.update_info, stopped_at=task.step))
        if self.is_complete:
            self.optimizer_modes.eval()
            self._write_final_files(evaluator)

    def _write_final_files(self, evaluator: Evaluator) -> None:
        task, config, folder, model = self.task, self.config, self.task.run_folder, self.model.state
        if self.world.on_main(partial(folder.has_final_files, task.step, export_settings(config))):
            return
        check_was_trained(task.progress, self.schedules)
        with self.engine.in_shards(checks_structure=True):
            average = CallbackStates(task, task.parameter_shards).tensors().get("ema", {})
            result = choose_result(config, folder, task.progress, model, average, task.task_state())
        export = audited_export(task, result, model, self.engine, evaluator.call)
        with self.engine.in_shards():
            write_result(result, config, folder, task.step, model, export)

    @property
    def is_complete(self) -> bool:
        task = self.task
        return task.is_finishing or task.training_data.is_complete(task.step, task.progress.epoch)

    # The step and the loop

    def _plan_batch_norm(self) -> None:
        """Its statistics are the whole batch's if each rank has one micro-batch, and they share."""
        task, world = self.task, self.world
        splits_model = world.data_size < world.size
        if splits_model or not self.micro_batches.follows_ranks or not has_batch_norm(task.model):
            return
        if self.config.sync_batch_norm is None:
            fill_in(self.config, sync_batch_norm=True)
        if self.config.sync_batch_norm:
            task.training_data.most_micro_batches = world.size

    def _loss_audit(self, stop_signal: StopSignal) -> SplitLossAudit | None:
        task = self.task
        if task.has_per_micro_batch_loss():
            return None
        tools = TrialTools(
            task=task,
            model=task.model,
            engine=self.engine,
            buffers=task.model_buffers,
            undoing_writes=self.model.audits.around_trial,
            muting_media=self.media.muted,
        )
        return SplitLossAudit(tools, stop_signal)

    def _step_tools(self, window: MetricWindow, estimates: Estimates) -> StepTools:
        task, config = self.task, self.config
        norm_function = global_norm
        if self.engine.reducer.is_ordered:
            from .engines.ordered import exact_global_norm

            norm_function = exact_global_norm
        numbers = DeviceNumbers(self.world.device)
        updaters = {
            name: Updater(
                name,
                masters,
                self.engine,
                task.loss_scaler,
                config,
                numbers,
                norm_function,
                is_one_of_several=len(self.masters) > 1,
            )
            for name, masters in self.masters.items()
        }
        return StepTools(
            config=config,
            model=task.model,
            engine=self.engine,
            buffers=task.model_buffers,
            masters=self.masters,
            updaters=updaters,
            loss_scaler=task.loss_scaler,
            numbers=numbers,
            denominator_estimates=estimates,
            window=window,
            autocast=autocast_for(config.precision, self.world.device),
            before_update=self.hooks.before_update,
        )

    def _make_loop(self, evaluate: Callable[[], dict[str, float]], stop_signal: StopSignal) -> Loop:
        task = self.task
        step_class = Step
        if self.has_own_step:
            from .own_step import OwnStep

            step_class = OwnStep
        tools = self._step_tools(task.metric_window, self.denominator_estimates)
        evaluation = GuardedEvaluation(
            evaluate, self.optimizer_modes.evaluating, self.hooks, task.checkpoints, stop_signal
        )
        logbook = Logbook(
            config=self.config,
            position=task,
            progress=task.progress,
            hooks=self.hooks,
            window=task.metric_window,
            reporter=task.reporter,
            masters=self.masters,
            schedules=self.schedules,
            has_eval_sets=bool(task.eval_sets),
        )
        return Loop(
            config=self.config,
            world=self.world,
            position=task,
            progress=task.progress,
            data=task.training_data,
            fetcher=task.train_fetcher,
            loss_weight=self.loss_weight,
            make_step=partial(step_class, tools),
            train_batch=task.train_batch,
            audits=self.model.audits,
            data_audit=self.data_audit,
            loss_audit=self._loss_audit(stop_signal),
            buffers=task.model_buffers,
            loss_scaler=task.loss_scaler,
            schedules=self.schedules,
            hooks=self.hooks,
            window=task.metric_window,
            logbook=logbook,
            bar=task.reporter.bar,
            evaluation=evaluation,
            has_eval_sets=bool(task.eval_sets),
            checkpointer=task.checkpoints,
            stop_signal=stop_signal,
            launched_at=self.launched_at,
        )

    def _search_micro_batch_size(self) -> int:
        from .micro_batch_search import MicroBatchSearch

        task = self.task
        estimates = Estimates(is_fp16=task.loss_scaler.enabled)
        search = MicroBatchSearch(
            tools=self._step_tools(MetricWindow(self.world), estimates),
            training_step=task.training_step,
            loss_weight=self.loss_weight,
            data=task.training_data,
            fetcher=task.train_fetcher,
            progress=task.progress,
            audits=self.model.audits,
        )
        with self.media.muted():
            return search.run()

    # Checkpoints

    def _stateful_parts(self, optimizers: dict[str, OptimizerState]) -> dict[str, Stateful]:
        """By their names in a checkpoint, in the order in which they are restored."""
        task = self.task
        parts: dict[str, Stateful] = {"model": self.model.state, "audits": self.model.audits}
        for name, schedule in self.schedules.items():
            parts[stored_name("schedule", name)] = schedule
        for optimizer in optimizers.values():
            parts[optimizer.label] = optimizer
        parts["training_weights"] = self.optimizer_modes
        parts["loss_scale"] = task.loss_scaler
        parts["denominators"] = self.denominator_estimates
        parts["window"] = task.metric_window
        parts["callbacks"] = CallbackStates(task, task.parameter_shards)
        names = task.checkpointed_task_files
        parts["task_files"] = TaskFiles(task.run_folder.path / "task", names, self.world)
        if self.config.deterministic:
            from .run.deterministic import Conditions

            blocks = self.model.block_count
            parts["deterministic"] = Conditions(self.config, self.world.device, blocks)
        return parts

    @contextmanager
    def _around_save(self) -> Iterator[None]:
        with self.optimizer_modes.evaluating(), self.model.audits.around_save():
            yield

    def _facts(self) -> dict[str, Any]:
        """What a checkpoint holds beside the parts' states."""
        task, names = self.task, self.model.state.names
        settings, defaults = stored_settings(self.config), default_settings(type(self.config))
        return {
            "settings": settings,
            "export_settings": export_settings(self.config),
            "left_at_default": [name for name in settings if settings[name] == defaults[name]],
            "micro_batch_size_was_found": self.micro_batches.is_from_search,
            "dataset": self.fingerprints.train,
            "eval_sets": self.fingerprints.eval_sets,
            "task": task.task_state(),
            "tied": {alias: name for alias, name in names.aliases.items() if alias != name},
            "base_fingerprint": names.base_fingerprint,
            "finished_by_callback": is_finished_by_callback(task, task.callbacks),
            "run_id": task.run_folder.info["id"],
        }

    def _restore(self, checkpoint: Checkpoint) -> None:
        task = self.task
        check_same_optimizers(checkpoint, by_name(task.optimizer))
        task.checkpoints.restore(checkpoint)
        task.step, task.epoch = task.progress.step, task.progress.epoch
        check_best(task.checkpoints, checkpoint, self.fingerprints.eval_sets, task.callbacks)

    def _find_place_in_stream(self) -> None:
        source, progress = self.task.training_data.source, self.task.progress
        if self.checkpoint and isinstance(source, StreamSource) and not self.is_complete:
            from .audits.stream_resume import resume_stream

            self.world.on_every_rank(partial(resume_stream, source, progress, self.has_new_data))

    def _update_folder(self, has_work: bool) -> None:
        """Make the folder's files describe the run as it stands at this step."""
        task, folder, step = self.task, self.task.run_folder, self.task.step
        is_branch = bool(self.checkpoint and self.checkpoint.path.parent != task.checkpoints.root)
        if has_work or is_branch:
            awaits_evaluation = bool(task.progress.before_evaluation)
            self.world.on_main(partial(folder.begin, self.config, step, awaits_evaluation))
            self.world.on_main(partial(forget_after, folder, step))
            self.world.on_main(self._record_launch)
        elif self.is_complete and not self.config.resume_from:
            self.world.on_main(partial(folder.forget_unsaved_extension, step))
            self.world.on_main(partial(forget_after, folder, step))
        branches.part_from_parent(task.checkpoints, folder, is_branch, has_work)

    def _record_launch(self) -> None:
        phase = Phase(
            after_step=self.task.step,
            settings=stored_settings(self.config),
            dataset=self.fingerprints.train,
            threads=torch.get_num_threads(),
            follows_ranks=self.micro_batches.follows_ranks,
            has_new_data=self.has_new_data,
            initial_weights=None if self.checkpoint else branches.place_of(self.weights),
        )
        branches.record_launch(self.task.run_folder, self.config, phase, self.checkpoint)

    # What is said at the start

    def _report_unused_flags(self) -> None:
        source = self.task.training_data.source
        report_unused_flags(
            self.config,
            self.task,
            optimizers=by_name(self.task.optimizer).values(),
            schedulers=[schedule.scheduler for schedule in self.schedules.values()],
            sampler=source.sampler if isinstance(source, SampledSource) else None,
        )

    def _introduce(self) -> None:
        task, config = self.task, self.config
        report_idle_settings(
            config,
            task.backend,
            task.model,
            by_name(task.optimizer).values(),
            next(iter(self.schedules.values())),
            task.training_data,
            task.metric_window,
            has_eval_sets=bool(task.eval_sets),
        )
        print_summary(
            config,
            self.world,
            type(task).__name__,
            task.backend,
            task.model,
            task.parameter_shards,
            task.training_data,
            task.run_folder,
            self.checkpoint,
        )
        if self.checkpoint:
            for correction in self.checkpoint.state["corrections"]:
                notice(correction)
        if self.world.device.type == "cuda":
            from .run.speed_advice import report_unused_speed

            shards, data, window = task.parameter_shards, task.training_data, task.metric_window
            report_unused_speed(config, self.world, shards, data, window, self.has_own_step)

    def _start_logging(self) -> None:
        reporter = self.cleanup.enter_context(self.task.reporter)
        self.media.send_to(reporter.log_media)
        self.cleanup.callback(self.media.send_to, None)
        self.cleanup.push(self._end_callbacks)

    def _end_callbacks(self, error: type[BaseException] | None, *_: object) -> None:
        is_audited = error is None and self.hooks.has("on_end")
        with refusing_writes(self.model.state) if is_audited else nullcontext():
            self.hooks.end(error)
