"""Calls a task's `build_*` methods in order, and puts each part on the task once it exists."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from .audits.class_mistakes import check_hook_names
from .audits.dataset_identity import identify_samples
from .audits.model_audits import ModelAudits
from .audits.same_data import SameDataAudit
from .audits.unused_flags import report_unused_data_flag
from .callbacks import Callback
from .checkpoint.fingerprints import fingerprint_dataset
from .checkpoint.format import Checkpoint
from .checkpoint.model_state import ModelNames, ModelState
from .data.batching import Fetcher
from .data.seeding import seed_generators
from .data.sources import TrainingData, check_dataset
from .distributed.membership import join
from .distributed.mesh import mesh_from_settings
from .distributed.signals import end_with_launcher
from .distributed.world import World
from .engines.base import Engine
from .errors import AuditError, TrainerError
from .model.blocks import checkpoint_activations, compile_blocks, find_blocks
from .model.buffers import Buffers, spare_batch_norm_statistics
from .model.layout import Splitting
from .model.modes import start_training_mode
from .model.precision import allow_tf32, prepare_precision
from .model.structure import check_model
from .optim.optimizers import by_name, check_optimizers, unfuse
from .optim.schedulers import Schedule
from .run.find_weights import Weights
from .run.folder import RunFolder
from .run.task_files import task_folder_of
from .store.downloads import copy_in_use, local_copy
from .task import Task, overrides

Fingerprint = dict[str, Any]


class DataFingerprints(NamedTuple):
    train: Fingerprint
    eval_sets: dict[str, Fingerprint]


class PlacedModel(NamedTuple):
    """What the library keeps about the model, beside the parts that show on the task."""

    state: ModelState
    audits: ModelAudits
    block_count: int


def start_engine(task: Task, engine_class: type[Engine], device: torch.device) -> Engine:
    """Meet the other ranks, and make the engine for them."""
    config = task.config
    allow_tf32(config.tf32)
    reducer_class = engine_class.usual_reducer
    # An evaluation gives the same bits on any number of ranks without any help.
    if config.deterministic and config.mode == "train":
        from .engines.ordered import OrderedReducer
        from .run.deterministic import use_deterministic_kernels

        use_deterministic_kernels(config)
        reducer_class = OrderedReducer
    splitting = _splitting_of(task)
    engine_class.check_settings(config, splitting)

    if engine_class.is_single_process:
        end_with_launcher()
        task.world = World(device)
    else:
        world = join(config.timeout)
        mesh = mesh_from_settings(config, world.rank, world.all_gather(world.local_size))
        task.world = dataclasses.replace(world, mesh=mesh)
    return engine_class(config, task.world, reducer_class(task.world), splitting)


def _splitting_of(task: Task) -> Splitting:
    ways = ("tensor_parallel_plan", "split_sequences", "pipeline_layers", "pipeline_loss")
    return Splitting(
        type(task).__name__,
        **{name: getattr(task, name) for name in ways if overrides(task, name)},
        has_own_train_batch=overrides(task, "train_batch"),
    )


# Data


def prepare_task(task: Task, weights: Weights | None, folder: RunFolder | None) -> None:
    restore_task_state(task, weights)
    seed_generators(task.config.seed, "prepare")
    task.world.on_main(task.prepare_data)
    if folder:
        folder.share()


def restore_task_state(task: Task, weights: Weights | None) -> None:
    task.load_task_files(task_folder_of(weights, task.run_folder, task.world) if weights else None)
    if weights and weights.task_state:
        task.load_task_state(weights.task_state)


def build_dataset(task: Task, split: str) -> Any:
    seed_generators(task.config.seed, "dataset", split)
    return task.build_dataset(split)


def build_inference_dataset(task: Task, split: str) -> Any:
    dataset = build_dataset(task, split)
    report_unused_data_flag(task.config, task, split)
    return dataset


def as_eval_sets(task: Task, built: Any) -> dict[str, Any]:
    """From what `build_dataset("eval")` may return to a dict. A single set has the empty name."""
    if built is None:
        return {}
    sets = dict(built) if isinstance(built, Mapping) else {"": built}
    for dataset in sets.values():
        check_dataset(dataset, "eval")
        SameDataAudit(dataset, "eval", task.world, task).check_indexed()
    if sets and not (overrides(task, "eval_step") or overrides(task, "eval_loop")):
        raise TrainerError(
            f"{type(task).__name__} must define eval_step or eval_loop, or return None from "
            'build_dataset("eval").'
        )
    return sets


def build_datasets(
    task: Task, weights: Weights | None, resumed: Checkpoint | None
) -> tuple[Any, DataFingerprints]:
    """For training. Returns the train dataset, and what identifies it and the evaluation's."""
    config, world = task.config, task.world
    prepare_task(task, weights, task.run_folder)
    dataset = build_dataset(task, "train")
    check_dataset(dataset, "train")
    eval_datasets = build_dataset(task, "eval")

    fingerprint = fingerprint_of_train_dataset(task, dataset)
    if any(other != fingerprint for other in world.on_every_rank(lambda: fingerprint)):
        raise AuditError(
            "The ranks built different train datasets. Each must build the whole of it, in one "
            "order (beware of sets and unseeded generators): the trainer assigns the samples. "
            "If they are in fact the same, give the dataset a `fingerprint` string."
        )
    SameDataAudit(dataset, "train", world, task).check_indexed()
    task.eval_sets = as_eval_sets(task, eval_datasets)

    def identify() -> DataFingerprints:
        saved = resumed.state if resumed else {}
        train = fingerprint | identify_samples(dataset, saved.get("dataset"), seconds=1)
        source = config.eval_data and copy_in_use(config.eval_data)
        eval_sets = {}
        for name, each in task.eval_sets.items():
            before = (saved.get("eval_sets") or {}).get(name)
            eval_sets[name] = fingerprint_dataset(each, source)
            eval_sets[name] |= identify_samples(each, before, seconds=0.2)
        return DataFingerprints(train, eval_sets)

    return dataset, world.on_main(identify)


def fingerprint_of_train_dataset(task: Task, dataset: Any) -> Fingerprint:
    source = task.config.train_data
    if source and task.world.on_main(lambda: copy_in_use(source) != source):
        # It is in a store, and perhaps only rank 0 has fetched it, in `prepare_data`.
        source = local_copy(source)
    return fingerprint_dataset(dataset, source)


def build_batching(task: Task, dataset: Any) -> None:
    task.collator = task.build_collator()
    task.train_fetcher = Fetcher(dataset, task.collator, task.config.seed, "train")
    if task.train_fetcher.is_stream and overrides(task, "build_sampler"):
        raise TrainerError("build_sampler cannot apply to a stream, which has no indices.")
    task.training_data = TrainingData(dataset, task.build_sampler, task.config, task.world)


# The model


def build_model(task: Task, engine: Engine) -> None:
    def build() -> None:
        task.model = task.build_model()

    task.needs_initial_weights = task.world.is_main or not engine.shards_model
    seed_generators(task.config.seed, "model")
    # torch gets the seed itself, so that a plain loop can start from the same weights.
    torch.manual_seed(task.config.seed)
    # A download may outlast --timeout, and may fail on the one rank that loads the weights.
    task.world.on_every_rank(build)
    if not isinstance(task.model, nn.Module):
        raise TrainerError(f"build_model returned {type(task.model).__name__}, not an nn.Module.")
    check_model(task.model)
    if engine.shards_model:
        # Only rank 0 may have loaded weights, and loading can unfreeze one, as transformers' does.
        parameters = dict(task.model.named_parameters())
        is_trained = task.world.broadcast({name: p.requires_grad for name, p in parameters.items()})
        for name, parameter in parameters.items():
            parameter.requires_grad_(is_trained.get(name, parameter.requires_grad))
    start_training_mode(task.model)


def place_model(task: Task, engine: Engine, weights: Weights | None, trains: bool) -> PlacedModel:
    """Build the model's optimizer, and let the engine place both. It loads no weights."""
    config, world, model = task.config, task.world, task.model
    names = ModelNames(model, task.base_parameters(model), world)
    if weights:
        names.check_fits(weights)
    prepare_precision(model, config, world.device)

    if trains:
        task.optimizer = check_optimizers(task.build_optimizer(model), model)
    else:
        # An `eval_loop` that looks at the optimizer during training must also run without one.
        task.optimizer = torch.optim.SGD(model.parameters())
    if not engine.allows_fused_optimizers:
        unfuse(by_name(task.optimizer).values())

    blocks = find_blocks(model, config.blocks or task.default_blocks(model))
    _apply_model_settings(task, engine, blocks, trains)
    task.model_buffers = Buffers(model, world)
    task.parameter_shards = engine.start(model, blocks)
    task.model_buffers.synchronize()
    state = ModelState(model, names, task.parameter_shards, task.model_buffers)
    return PlacedModel(state, ModelAudits(task, model, engine), len(blocks))


def _apply_model_settings(
    task: Task, engine: Engine, blocks: list[nn.Module], trains: bool
) -> None:
    config, world, model = task.config, task.world, task.model
    if config.sync_batch_norm:
        from .model.sync_batch_norm import SyncBatchNorm

        syncing = SyncBatchNorm(world, lambda: engine.is_on_own_samples, lambda: engine.is_padding)
        syncing.attach(model)
    if config.fp8 and trains:
        from .model.float8 import train_in_float8

        train_in_float8(blocks, world.device)
    if config.compile:
        dynamic = True if trains and task.training_data.is_ragged else None
        compile_blocks(model, blocks, config.compile_backend, config.compile_mode, dynamic)
    if config.activation_checkpointing and trains:
        checkpoint_activations(model, blocks, share=float(config.activation_checkpointing))
    # Statistics that are synchronised over the ranks leave padding out by themselves.
    if not (config.sync_batch_norm and world.size > 1):
        spare_batch_norm_statistics(model, lambda: engine.is_padding)


# The rest of a training


def build_schedules(task: Task) -> dict[str, Schedule]:
    total_steps = task.training_data.total_steps
    schedules = {
        name: Schedule(task.build_scheduler(optimizer, total_steps), optimizer)
        for name, optimizer in by_name(task.optimizer).items()
    }
    task.lr_schedule = schedules.get("", schedules)
    return schedules


def build_callbacks(task: Task) -> None:
    task.callbacks = list(task.build_callbacks())
    for callback in task.callbacks:
        check_hook_names(type(callback), Callback, Task)
    for wanted in Task.build_callbacks(task):
        if not any(isinstance(callback, type(wanted)) for callback in task.callbacks):
            raise TrainerError(
                f"The flags ask for {type(wanted).__name__}, but build_callbacks leaves it out. "
                "Return [*super().build_callbacks(), ...]."
            )
