"""Everything before the first step: the folder, the data, the model, and the state to resume."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .batching import Fetcher
from .blocks import checkpoint_activations, compile_blocks, find_blocks
from .buffers import Buffers
from .callbacks import callbacks_from_flags
from .checkpoint_format import Checkpoint, WeightsFile
from .checkpoint_search import find_resume_point, open_weights
from .checkpoints import Checkpoints
from .config import better_direction, stored_settings, validate
from .errors import TrainerError, notify
from .fingerprints import fingerprint_dataset, refuse, refuse_changes
from .optimizers import check_optimizer
from .precision import LossScaler, prepare_precision
from .progress import Progress
from .reporting import Reporter, print_summary
from .run_folder import RunFolder
from .schedulers import Schedule
from .seeding import seed_generators
from .sources import TrainingData, check_dataset
from .unread import watching_flags
from .window import MetricWindow

if TYPE_CHECKING:
    from .base import Trainer


def start_training(trainer: Trainer, cleanup: ExitStack) -> bool:
    """Get ready for the next step. Returns whether there is one to take."""
    join_world(trainer, "train")
    config, world = trainer.config, trainer.world
    trainer.run_folder = RunFolder.claim(config, world, cleanup)
    trainer.checkpoints = Checkpoints(trainer)
    cleanup.callback(trainer.checkpoints.close)
    checkpoint = find_resume_point(trainer.checkpoints.root, config, world)
    weights: Checkpoint | WeightsFile | None = checkpoint
    if checkpoint:
        refuse_changes(checkpoint, stored_settings(config))
        config.micro_batch_size = config.micro_batch_size or checkpoint.settings["micro_batch_size"]
    else:
        world.on_main(trainer.run_folder.clear_task_files)
        if config.init_from:
            weights = open_weights(Path(config.init_from).expanduser(), world)
    even_share = -(-config.global_batch_size // world.data_size)
    if config.global_batch_tokens:
        config.micro_batch_size = config.micro_batch_size or even_share
    else:
        config.micro_batch_size = min(
            config.micro_batch_size or even_share, config.global_batch_size
        )

    _build_training_data(trainer, weights, checkpoint)
    build_model(trainer, weights, for_training=True)
    if weights:
        trainer.checkpoints.load_weights(weights, "model")
    _build_training_state(trainer, checkpoint)

    progress = trainer.progress
    trainer.reporter = Reporter(trainer)
    if checkpoint and trainer._is_complete():
        _refuse_a_shortened_run(trainer, checkpoint)
        notify(f"This run has already finished, at step {progress.step}.")
        if not trainer.is_finishing:
            notify(
                "To extend it, raise --max_epochs or --max_steps. To start afresh, add --overwrite."
            )
        return False
    if config.stop_at_step and progress.step >= config.stop_at_step:
        notify(f"The run is at step {progress.step}. Drop --stop_at_step to go on.")
        return False
    world.on_main(lambda: trainer.run_folder.begin(config, progress.step))
    print_summary(trainer, checkpoint)
    cleanup.enter_context(trainer.reporter)
    for callback in trainer.callbacks:
        cleanup.callback(callback.on_end, trainer)
    trainer.metric_window.start_clock()
    return True


def _refuse_a_shortened_run(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """An unfinished run must not pass for a finished one because a flag was left out."""
    for name in () if trainer.run_folder.info.get("finished") else ("max_epochs", "max_steps"):
        before, now = checkpoint.settings[name], getattr(trainer.config, name)
        if before != now:
            raise refuse(checkpoint, f"{name} was {before} and is now {now}, which leaves no step")


def join_world(trainer: Trainer, mode: Any) -> None:
    if not isinstance(trainer.config, trainer.config_class):
        raise TrainerError(
            f"{type(trainer).__name__} needs a {trainer.config_class.__name__}, "
            f"not a {type(trainer.config).__name__}."
        )
    # A copy, because what is worked out for this run must not leak into the caller's next one.
    config = trainer.config = copy.copy(trainer.config)
    config.mode = mode
    if mode != "train" and hasattr(trainer, "progress"):  # this object has just trained
        config.overwrite, config.stop_at_step = False, None
        config.init_from = config.resume_from = None
    if config.debug:
        config.num_workers, config.timeout = 0, 24 * 3600.0
        config.loggers = [name for name in config.loggers if name != "wandb"]
    if config.monitor:
        config.monitor_mode = better_direction(config)
    validate(config, trainer.backend)
    trainer.step, trainer.epoch, trainer.is_finishing = 0, 0, False
    trainer.callbacks = []
    trainer.world = trainer._join()


def prepare_task(trainer: Trainer, weights: Checkpoint | WeightsFile | None) -> None:
    if weights and weights.task_state:
        trainer.load_task_state(weights.task_state)
    seed_generators(trainer.config.seed, "prepare")
    trainer.world.on_main(trainer.prepare_data)


def build_dataset(trainer: Trainer, split: str) -> Any:
    seed_generators(trainer.config.seed, "dataset", split)
    return trainer.build_dataset(split)


def build_eval_sets(trainer: Trainer) -> dict[str, Any]:
    built = build_dataset(trainer, "eval")
    sets = dict(built) if isinstance(built, Mapping) else {} if built is None else {"": built}
    for dataset in sets.values():
        check_dataset(dataset, "eval")
    if sets and not (trainer._overrides("eval_step") or trainer._overrides("eval_loop")):
        raise TrainerError(
            f"{type(trainer).__name__} must define eval_step or eval_loop, or return None from "
            'build_dataset("eval").'
        )
    return sets


def build_model(
    trainer: Trainer, weights: Checkpoint | WeightsFile | None, for_training: bool
) -> None:
    config = trainer.config
    trainer.needs_initial_weights = trainer.world.is_main or not trainer._shards_model()
    seed_generators(config.seed, "model")
    # The seed itself, so that a plain loop can start from the same weights.
    torch.manual_seed(config.seed)
    # A download may outlast --timeout, and may fail on the one rank that loads the weights.
    trainer.world.on_every_rank(lambda: setattr(trainer, "model", trainer.build_model()))
    model = trainer.model
    if not isinstance(model, nn.Module):
        raise TrainerError(f"build_model returned {type(model).__name__}, not an nn.Module.")
    _set_training_mode(model)
    trainer.checkpoints.describe_model(weights)
    prepare_precision(model, config, trainer.device)

    if for_training:
        with watching_flags(config, "build_optimizer"):
            trainer.optimizer = check_optimizer(trainer.build_optimizer(model), model)
    else:
        trainer.optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad])
    blocks = find_blocks(model, config.blocks)
    if config.compile:
        compile_blocks(model, blocks, config.compile_backend)
    if config.activation_checkpointing and for_training:
        checkpoint_activations(model, blocks)
    trainer.model_buffers = Buffers(model, trainer.world)
    trainer.parameter_shards = trainer._wrap(blocks)
    trainer.trained_shards = [s for s in trainer.parameter_shards.values() if s.is_trained_here]
    trainer.model_buffers.synchronize()


def _set_training_mode(model: nn.Module) -> None:
    """Pretrained models arrive in eval mode. Only a frozen part that was put in it stays so."""
    resting = [
        part
        for module in model.modules()
        for part in module.children()
        if module.training
        and not (part.training or any(p.requires_grad for p in part.parameters()))
    ]
    model.train()
    for part in resting:
        part.eval()


def check_monitors(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """A metric's name can be checked only when the first of its kind has been computed."""
    known = trainer.progress.metrics
    evaluated = not trainer.eval_sets or any(name.startswith("eval/") for name in metrics)
    for monitor in (trainer.config.monitor, trainer.lr_schedule.monitor):
        if monitor is None or monitor in known or not evaluated:
            continue
        if monitor.startswith("train/") and "train/loss" not in known:
            continue
        raise TrainerError(f"The monitor {monitor} is not logged. Choose from: {', '.join(known)}.")


def _build_training_data(
    trainer: Trainer, weights: Checkpoint | WeightsFile | None, checkpoint: Checkpoint | None
) -> None:
    config = trainer.config
    with watching_flags(config, "build_dataset", ("train_data", "eval_data")):
        prepare_task(trainer, weights)
        dataset = build_dataset(trainer, "train")
        check_dataset(dataset, "train")
        trainer.eval_sets = build_eval_sets(trainer)
    fingerprint = fingerprint_dataset(dataset, config.train_data)
    if any(other != fingerprint for other in trainer.world.on_every_rank(lambda: fingerprint)):
        raise TrainerError(
            "The ranks built different train datasets. Each must build the whole of it, in one "
            "order (beware of sets and unseeded generators): the trainer deals the samples. If "
            "they are in fact the same, give the dataset a `fingerprint` string."
        )
    trainer.checkpoints.dataset_fingerprint = fingerprint
    if checkpoint:
        refuse_changes(checkpoint, stored_settings(config), fingerprint)
    trainer.collator = trainer.build_collator()
    trainer.train_fetcher = Fetcher(dataset, trainer.collator, config.seed, "train")
    if trainer.train_fetcher.is_stream and trainer._overrides("build_sampler"):
        raise TrainerError("build_sampler cannot apply to a stream, which has no indices.")
    with watching_flags(config, "build_sampler"):
        trainer.training_data = TrainingData(dataset, trainer.build_sampler, config)
    if not trainer.eval_sets and (config.eval_every or config.eval_at_start):
        notify('Notice: nothing will be evaluated, as build_dataset("eval") returned None.')


def _build_training_state(trainer: Trainer, checkpoint: Checkpoint | None) -> None:
    config, data = trainer.config, trainer.training_data
    with watching_flags(config, "build_scheduler"):
        described = trainer.build_scheduler(trainer.optimizer, data.total_steps)
    trainer.lr_schedule = Schedule(described, trainer.optimizer)
    trainer.loss_scaler = LossScaler(enabled=config.precision == "fp16")
    trainer.metric_window = MetricWindow(
        trainer.world, data.lengths, trainer.flops_per_token(trainer.model)
    )
    trainer.progress = Progress()
    trainer.callbacks = list(trainer.build_callbacks())
    for wanted in callbacks_from_flags(config):
        if not any(isinstance(callback, type(wanted)) for callback in trainer.callbacks):
            raise TrainerError(
                f"The flags ask for {type(wanted).__name__}, but build_callbacks leaves it out. "
                "Return [*super().build_callbacks(), ...]."
            )
    if checkpoint:
        trainer.checkpoints.restore(checkpoint)
    for callback in trainer.callbacks:
        callback.on_start(trainer)
