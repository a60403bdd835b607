"""Refuse settings that are out of range, contradict each other, or would be ignored."""

from typing import Any

from ..errors import TrainerError
from .directions import better_direction
from .fields import field_default, traits_of
from .limits import check_limits, require_at_least
from .train_config import UNSPLIT, TrainConfig


def validate(config: TrainConfig, backend: str) -> None:
    check_limits(config)
    _check_ranges(config)
    _check_backend(config, backend)
    _check_launch(config)
    _check_batches(config)
    _check_update(config)
    _check_evaluation(config)


def unset_value(config_class: type[TrainConfig], name: str) -> Any:
    """The value at which a backend's setting asks for nothing. A subclass's default may ask."""
    owner = TrainConfig if name in TrainConfig.__dataclass_fields__ else config_class
    return field_default(owner.__dataclass_fields__[name])


def _check_ranges(config: TrainConfig) -> None:
    require_at_least(
        config,
        1,
        "max_epochs max_steps stop_at_step timeout global_batch_size micro_batch_size log_every "
        "global_batch_tokens micro_batch_tokens eval_batch_size max_eval_batches max_bad_steps "
        "keep_every early_stopping_patience pipeline_parallel tensor_parallel skip_loss_spikes "
        "overfit_batches peak_flops histogram_every context_parallel",
    )
    require_at_least(
        config,
        0,
        "num_workers learning_rate weight_decay warmup min_learning_rate max_grad_norm "
        "eval_every save_every save_every_epochs save_every_minutes keep_last "
        "sanity_eval_batches eval_every_epochs stop_after_minutes store_timeout",
    )
    if not all(decay >= 0 for decay in config.weight_decay_by_name.values()):
        raise TrainerError("Each decay in --weight_decay_by_name must be at least 0.")
    if config.eval_every_epochs == 0 or config.stop_after_minutes == 0:
        raise TrainerError("--eval_every_epochs and --stop_after_minutes must be above 0.")
    if config.ema_decay is not None and not 0 < config.ema_decay < 1:
        raise TrainerError(f"--ema_decay must lie between 0 and 1, not {config.ema_decay}.")
    if not 0 <= (config.activation_checkpointing or 0) <= 1:
        raise TrainerError(
            "--activation_checkpointing takes true, false or a share of the blocks from 0 to 1, "
            f"not {config.activation_checkpointing}."
        )
    if config.warmup >= 1 and config.warmup != int(config.warmup):
        raise TrainerError(
            f"--warmup {config.warmup} is neither a whole number of steps nor a fraction below 1."
        )
    steps = config.profile_steps
    if steps and (len(steps) != 2 or not 1 <= steps[0] <= steps[1]):
        raise TrainerError(
            "--profile_steps takes a first and a last step, such as --profile_steps 10 12."
        )


def _check_backend(config: TrainConfig, backend: str) -> None:
    for name, traits in traits_of(type(config)).items():
        if not traits.backends or backend in traits.backends:
            continue
        if getattr(config, name) != unset_value(type(config), name):
            scripts = " or ".join(f"{owner}_train.py" for owner in traits.backends)
            raise TrainerError(f"--{name} has no effect on the {backend} backend. Use {scripts}.")
    if config.fp8 and config.tensor_parallel > 1:
        raise TrainerError("--fp8 cannot go with --tensor_parallel, which splits the same layers.")
    splits = (config.tensor_parallel, config.context_parallel, config.pipeline_parallel)
    if config.sync_batch_norm and max(splits) > 1:
        raise TrainerError(
            "--sync_batch_norm needs each rank to run the whole model on samples of its own, so it "
            "cannot go with --tensor_parallel, --context_parallel or --pipeline_parallel."
        )


def _check_launch(config: TrainConfig) -> None:
    if config.resume_from and config.init_from:
        raise TrainerError(
            "Give --resume_from (the whole state) or --init_from (the weights), not both."
        )
    if config.overwrite and config.mode != "train":
        raise TrainerError(f"--overwrite deletes a run, so it cannot go with --mode {config.mode}.")
    if config.replay_step is not None:
        raise TrainerError("--replay_step needs --mode replay.")
    is_branching = config.new_data or config.rewind_to is not None
    if is_branching and config.mode == "train" and not config.resume_from:
        raise TrainerError(
            "--rewind_to and --new_data start a branch. Name the run with --resume_from, and give "
            "the branch a new --output_dir."
        )
    if min(config.skip_steps, default=1) < 1:
        raise TrainerError("--skip_steps counts from 1.")
    if config.stop_at_step and config.mode != "train":
        raise TrainerError(f"--stop_at_step has no effect with --mode {config.mode}.")


def _check_batches(config: TrainConfig) -> None:
    if config.global_batch_tokens:
        if config.sampler not in ("random", "sequential"):
            raise TrainerError("--global_batch_tokens works with --sampler random or sequential.")
        return
    size = config.micro_batch_size
    if size is None or size == "auto" or size == UNSPLIT:
        return
    # A task's default is cut down to the batch, as the user did not ask for it.
    is_default = size == type(config).micro_batch_size
    if size > config.global_batch_size and not is_default:
        raise TrainerError(
            f"--micro_batch_size {size} is larger than "
            f"--global_batch_size {config.global_batch_size}."
        )


def _check_update(config: TrainConfig) -> None:
    if config.half_weights and config.precision == "fp32":
        raise TrainerError("--half_weights needs --precision bf16 or fp16.")
    if config.use_ema and config.ema_decay is None and config.mode == "train":
        raise TrainerError("--use_ema needs an --ema_decay.")
    if config.min_learning_rate > config.learning_rate:
        raise TrainerError("--min_learning_rate is above --learning_rate.")


def _check_evaluation(config: TrainConfig) -> None:
    if config.eval_every_epochs and config.eval_every not in (None, type(config).eval_every):
        raise TrainerError("Give --eval_every (steps) or --eval_every_epochs, not both.")
    if config.mode == "train":
        better_direction(config)  # It refuses a monitor whose direction is not known.
    if config.use_best and not config.monitor and config.mode == "train":
        raise TrainerError("--use_best needs a --monitor, such as eval/loss.")
    if config.early_stopping_patience and not config.monitor:
        raise TrainerError("--early_stopping_patience needs a --monitor, such as eval/loss.")
