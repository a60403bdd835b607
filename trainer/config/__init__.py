"""Every setting of the library. A field is a flag, and the string under it is its help."""

import copy
import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import MISSING, Field, asdict, dataclass, field, fields
from typing import Any, Literal, Self

from ..errors import TrainerError, hide_secrets

SamplerName = Literal["random", "sequential", "length_grouped", "bucket"]
SchedulerName = Literal[
    "constant", "linear", "cosine", "one_cycle", "inverse_sqrt", "wsd", "plateau", "cooldown"
]

UNSPLIT = 2**31
"""A `micro_batch_size` that splits no batch, even one that is larger than `global_batch_size`."""

LAUNCH_SETTINGS = ("mode", "stop_at_step", "stop_after_minutes", "overwrite", "debug", "quiet")
"""Settings that belong to one launch, and so are not stored with the run."""

BACKEND_SETTINGS = {
    "zero_stage": ("deepspeed",),
    "deepspeed_config": ("deepspeed",),
    "pipeline_parallel": ("deepspeed",),
    "offload": ("fsdp", "deepspeed"),
    "tensor_parallel": ("fsdp",),
    "shard_size": ("fsdp",),
    "reshard_after_forward": ("fsdp",),
}
"""Settings that only the named backends understand."""

MACHINE_SETTINGS = (
    *("output_dir", "timeout", "num_workers", "loggers", "profile_steps", "peak_flops"),
    *("store_timeout", *BACKEND_SETTINGS),
)
"""Settings that suit the place where a launch runs. A resumed run does not inherit them."""


def setting(
    default: Any = MISSING,
    *,
    is_inherited: bool = True,
    changes_result: bool = True,
    shapes_export: bool = False,
    **options: Any,
) -> Any:
    """A config's field that says how a stored run treats it. `options` go to `dataclasses.field`.

    `is_inherited`: a launch that does not give the setting takes the stored run's value.
    `changes_result`: if false, a finished run may be given another value without complaint.
    `shapes_export`: a finished run that is given another value writes its final files again.
    """
    metadata = {
        "is_inherited": is_inherited,
        "changes_result": changes_result and not shapes_export,
        "shapes_export": shapes_export,
    }
    return field(default=default, metadata=metadata, **options)


def _by_name(default: Any) -> Any:
    """A field that takes no position among the arguments, so that it shifts no other."""
    return field(default=default, kw_only=True)


@dataclass
class TrainConfig:
    """Subclass this, as a dataclass, to add flags or change defaults."""

    # Not among its `vars`, which people pass on to other constructors.
    __slots__ = ("_given", "_unchosen", "__dict__", "__weakref__")

    def __new__(cls, *args: Any, **given: Any) -> Self:
        config = super().__new__(cls)
        mark_given(config, given)
        return config

    def __setattr__(self, name: str, value: Any) -> None:
        """To set a number back to its default, as a sweep may, is to choose it."""
        old, default = vars(self).get(name), getattr(type(self), name, None)
        if all(isinstance(x, int | float) for x in (old, value)) and old != value == default:
            mark_given(self, _given(self) | {name}.difference(LAUNCH_SETTINGS))
        super().__setattr__(name, value)

    # Run
    task: str | None = None
    """Which of the entry script's tasks to run."""
    mode: Literal["train", "eval", "predict", "check"] = "train"
    """What to do. `check` tests that every backend takes the same steps with your code."""
    output_dir: str | None = None
    """The run's folder, or a URL such as s3://bucket/run. Naming it again continues the run."""
    overwrite: bool = False
    """Start afresh. The run in `output_dir` is deleted once the new one has a checkpoint."""
    resume_from: str | None = None
    """Another run's folder or checkpoint, to continue in this run's folder."""
    init_from: str | None = None
    """A run's folder, a checkpoint or a safetensors file, from which to take the weights alone."""
    seed: int = 0
    """Decides the initial weights, the order of the samples, augmentation and dropout."""
    deterministic: bool = _by_name(False)
    """The same bits on any number of ranks, and across a resume, for one `micro_batch_size`."""
    max_epochs: int | None = None
    """Train this many epochs. With `max_steps` too, the first limit reached ends the run."""
    max_steps: int | None = None
    """Train this many global batches. With neither limit set: one epoch, or the task's default."""
    stop_at_step: int | None = None
    """Save and exit after this step, leaving the schedule as it is."""
    stop_after_minutes: float | None = _by_name(None)
    """A time limit for this launch: then save and exit. The same command continues."""
    timeout: float = 600.0
    """Seconds that a rank waits for the others before it ends the job."""
    store_timeout: float = _by_name(120.0)
    """Seconds for which a request to a store, such as S3, is retried before the job ends."""
    debug: bool = False
    """For breakpoints: no loader workers, no wandb, and a timeout of a day."""
    quiet: bool = _by_name(False)
    """Print only notices, warnings and errors."""

    # Data
    train_data: str | None = None
    """Where the training data is."""
    eval_data: str | None = None
    """Where the evaluation data is."""
    predict_data: str | None = None
    """Where the inputs of `--mode predict` are."""
    sampler: SamplerName = "random"
    """How global batches are picked. The last two need a dataset with `lengths`."""
    num_workers: int = 0
    """Processes per rank that load batches ahead. They never change the result."""
    drop_last: bool = _by_name(False)
    """Leave out an epoch's last batch if it is short. Evaluation still sees every sample."""
    overfit_batches: int | None = _by_name(None)
    """Train on only the first so many batches, over and over, to see that the model can learn."""

    # Batch
    global_batch_size: int = 32
    """Samples per optimizer step, over all ranks."""
    micro_batch_size: int | Literal["auto"] | None = None
    """Samples per forward pass. auto: the most that fit. Unset: an even share. Kept on resume."""
    global_batch_tokens: int | None = None
    """Fill each step with up to this many tokens, in place of `global_batch_size` samples."""
    micro_batch_tokens: int | None = None
    """Also end a micro-batch before its padded size passes this many tokens."""
    eval_batch_size: int | None = None
    """Samples per forward pass in evaluation and prediction. Unset: `micro_batch_size`."""
    max_eval_batches: int | None = None
    """Evaluate only this many batches of each set, counted over all ranks."""

    # Update
    optimizer: str = "adamw"
    """A class in torch.optim, in any letter case; muon_adamw; or any class's import path."""
    optimizer_args: dict[str, Any] = field(default_factory=dict)
    """More arguments for the optimizer, such as '{momentum: 0.9}'."""
    learning_rate: float = 1e-3
    """The peak rate."""
    weight_decay: float = 0.0
    """Weight decay, for parameters with two or more dimensions."""
    decay_norms_and_biases: bool = False
    """Apply the weight decay to every parameter."""
    scheduler: SchedulerName = "constant"
    """How the rate moves after the warm-up. `wsd` is warm-up, stable, decay."""
    scheduler_args: dict[str, Any] = field(default_factory=dict)
    """Such as '{cycles: 3}', wsd's '{decay: 0.2}', cooldown's '{steps: 200}', or plateau's."""
    warmup: float = 0.0
    """Length of the warm-up: steps, or below 1 a fraction of the run."""
    min_learning_rate: float = 0.0
    """The rate never decays below this."""
    max_grad_norm: float = 0.0
    """Clip the global gradient norm to this. 0: off."""
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    """The type to autocast to. fp16 scales the loss. auto: a GPU's fastest, and fp32 on a CPU."""
    tf32: bool | None = _by_name(None)
    """Let a GPU round fp32 products to TF32. Unset: as torch has it, in cuDNN's layers only."""
    fp8: bool = _by_name(False)
    """Train the blocks' wide linear layers in 8 bits, through torchao. It wants `compile`."""
    half_weights: bool = False
    """Hold the weights in `precision` too. The optimizer keeps fp32 masters."""
    max_bad_steps: int = 10
    """Abort after this many dropped steps in a row."""
    skip_loss_spikes: float | None = None
    """Also drop a step whose loss is this many standard deviations above the recent mean."""
    ema_decay: float | None = None
    """Keep a moving average of the weights with this decay, such as 0.999."""
    use_ema: bool = False
    """Use the moving average for the final weights, the export, and eval and predict modes."""
    use_best: bool = _by_name(False)
    """Take the final weights and the export from the step with the best `monitor`."""
    sync_batch_norm: bool = _by_name(False)
    """BatchNorm takes its statistics over all ranks. Exact with one micro-batch on each."""

    # Cadence
    log_every: int = 50
    """Steps between rows of training metrics."""
    eval_every: int | None = None
    """Steps between evaluations. Unset: after each epoch. 0: only when training completes."""
    eval_every_epochs: float | None = _by_name(None)
    """Epochs between evaluations, such as 5 or 0.25, in place of `eval_every`."""
    sanity_eval_batches: int = _by_name(0)
    """Try the evaluation on this many batches before a launch's first step. It changes nothing."""
    eval_at_start: bool = False
    """Also evaluate before the first step."""
    save_every: int | None = None
    """Steps between checkpoints. Unset: see `save_every_epochs`. 0: never by steps."""
    save_every_epochs: int | None = None
    """Epochs between checkpoints. Unset: 1, unless `save_every` is set."""
    save_every_minutes: float = 15.0
    """Also save when the last checkpoint is this old. 0: off."""
    background_save: bool = True
    """Write checkpoints while training goes on, at the cost of a copy in host memory."""
    keep_last: int = 2
    """How many recent checkpoints to keep. 0: all."""
    keep_every: int | None = None
    """Save a checkpoint that is never rotated out, every this many steps."""
    monitor: str | None = None
    """A logged metric, such as eval/loss, whose best checkpoint is kept."""
    monitor_mode: Literal["min", "max"] | None = None
    """min or max. Unset: max for accuracy, f1, rouge, reward and the like, else min."""
    early_stopping_patience: int | None = None
    """Finish after this many values of the monitor in a row without a new best."""
    loggers: list[str] = field(default_factory=lambda: os.getenv("SAMESTEP_LOGGERS", "").split())
    """Any of wandb and tensorboard, or none. Unset: SAMESTEP_LOGGERS, or none."""
    wandb_project: str | None = None
    """The wandb project. Unset: WANDB_PROJECT, or samestep."""
    run_name: str | None = _by_name(None)
    """The run's name, for the loggers. Unset: WANDB_NAME, or its folder's."""
    run_group: str | None = _by_name(None)
    """A group of runs that belong together, for the loggers."""
    run_tags: list[str] = field(default_factory=list, kw_only=True)
    """Words to find the run by, for the loggers."""
    log_layer_norms: bool = False
    """Log the gradient norm and the weight norm of each parameter."""
    histogram_every: int | None = _by_name(None)
    """Steps between histograms of each trained parameter's values and gradient."""
    peak_flops: float | None = _by_name(None)
    """One device's peak FLOP/s, for train/mfu. Unset: a known GPU's, in half precision."""
    profile_steps: list[int] = field(default_factory=list)
    """The first and last step of a torch.profiler trace."""

    # Scale
    blocks: list[str] = field(default_factory=list)
    """Class names or paths (layers.*) of the model's blocks, or none. Unset: repeated modules."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    compile: bool = False
    """Run each block, and a language model's loss, through torch.compile."""
    compile_backend: str = "inductor"
    """The back end of torch.compile."""
    compile_mode: str | None = _by_name(None)
    """The mode of torch.compile, such as max-autotune-no-cudagraphs."""
    offload: bool | Literal["optimizer", "parameters"] = False
    """FSDP, DeepSpeed: keep the optimizer, or the parameters too, on the CPU. true: all it can."""
    zero_stage: Literal[0, 1, 2, 3] | None = None
    """DeepSpeed: the ZeRO stage. Unset: the JSON's, else 2, or 1 with a pipeline."""
    deepspeed_config: str | None = None
    """DeepSpeed: a JSON file, whose "auto" values are filled in from the flags."""
    pipeline_parallel: int = 1
    """DeepSpeed: the number of pipeline stages."""
    tensor_parallel: int = 1
    """FSDP: the number of ranks that split each layer."""
    shard_size: int | Literal["node"] | None = None
    """FSDP: shard within groups of this many ranks, or each node, and replicate across them."""
    reshard_after_forward: bool = True
    """FSDP: false keeps the parameters gathered until the backward pass: faster, but larger."""


def field_default(setting: Field) -> Any:
    return setting.default if setting.default_factory is MISSING else setting.default_factory()


def mark_given(config: TrainConfig, names: Iterable[str]) -> None:
    object.__setattr__(config, "_given", frozenset(names))


def _given(config: TrainConfig) -> frozenset[str]:
    return getattr(config, "_given", frozenset())


def with_setting(config: TrainConfig, name: str, value: Any) -> TrainConfig:
    changed = copy.copy(config)
    setattr(changed, name, value)
    mark_given(changed, {*_given(config), name})
    return changed


def mark_inherited(config: TrainConfig, *names: str) -> None:
    """These values are not the user's, although they may differ from the defaults."""
    values = {name: copy.copy(getattr(config, name)) for name in names}
    object.__setattr__(config, "_unchosen", getattr(config, "_unchosen", {}) | values)


def was_chosen(config: TrainConfig, setting: Field) -> bool:
    """Whether the user gave this setting a value, even the default one."""
    name, given = setting.name, _given(config)
    # `dataclasses.replace` names them all, which says nothing of what its caller chose. To train,
    # they all count, so that a sweep gets what it asks for; but no checkpoint goes for that.
    if len(given) == len(fields(config)) and (config.mode != "train" or name == "keep_last"):
        given = frozenset()
    if name in given or setting.default is setting.default_factory is MISSING:
        return True
    unchosen = getattr(config, "_unchosen", {}).get(name, field_default(setting))
    return _plain(getattr(config, name)) != _plain(unchosen)


def chosen_names(config: TrainConfig) -> set[str]:
    return {setting.name for setting in fields(config) if was_chosen(config, setting)}


def mark_derived(config: TrainConfig) -> None:
    """Tell what `__post_init__` has worked out from what the user assigned afterwards."""
    if hasattr(config, "_unchosen") or not hasattr(config, "__post_init__"):
        return
    with suppress(TypeError, ValueError, AttributeError):  # its arguments alone may not be valid
        fresh = type(config)(**{name: getattr(config, name) for name in _given(config)})
        names = [f.name for f in fields(config) if f.name not in _given(config)]
        mark_inherited(config, *(k for k in names if getattr(fresh, k) == getattr(config, k)))


def default_settings(config_class: type) -> dict[str, Any]:
    """Like `stored_settings`. A field without a default has None."""
    return {
        f.name: None if f.default is f.default_factory is MISSING else _plain(field_default(f))
        for f in fields(config_class)
        if f.name not in LAUNCH_SETTINGS
    }


def stored_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings that describe the run, as plain JSON values."""
    settings = {key: value for key, value in asdict(config).items() if key not in LAUNCH_SETTINGS}
    return _plain(settings)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    return getattr(value, "name", value) if hasattr(value, "_value_") else hide_secrets(str(value))


_FALLING = (
    "loss|error|err|perplexity|ppl|nll|bpb|bpc|bits|mse|rmse|rmsle|mae|mape|smape|mase|crps|wer|cer|"
    "eer|fid|kid|lpips|ece|brier|kl|distance"
)
_RISING = (
    "accuracy|acc|f1|fbeta|auc|auroc|auprc|ap|map|precision|recall|sensitivity|specificity|"
    "m?iou|jaccard|dice|(sacre)?bleu|rouge[a-z]*|meteor|chrf|cider|bertscore|r2|match|em|mcc|"
    "matthews|kappa|pearsonr?|spearmanr?|kendall|corr|correlation|ndcg|mrr|hits?|psnr|ssim|snr|"
    "sdr|pesq|stoi|rewards?|returns?|success|win|likelihood"
)


def usual_direction(monitor: str) -> Literal["min", "max"] | None:
    """By the metric's own name, or else by its set's. None for a name that says nothing."""
    for part in reversed(monitor.lower().split("/")):
        if re.search(rf"(?<![a-z])({_FALLING})(?![a-z])", part):
            return "min"
        if re.search(rf"(?<![a-z])({_RISING})(?![a-z])", part):
            return "max"
    return None


def better_direction(config: TrainConfig) -> Literal["min", "max"]:
    return config.monitor_mode or usual_direction(config.monitor or "") or "min"


def require_at_least(config: TrainConfig, minimum: int, names: str) -> None:
    """Refuse any of the space-separated settings that is set and below the minimum."""
    for name in names.split():
        value = getattr(config, name)
        if value not in (None, "auto") and not (math.isfinite(value) and value >= minimum):
            raise TrainerError(f"--{name} must be at least {minimum}, not {value}.")


def validate(config: TrainConfig, backend: str) -> None:
    """Refuse settings that are out of range, contradict each other, or would be ignored."""
    require_at_least(
        config,
        1,
        "max_epochs max_steps stop_at_step timeout global_batch_size micro_batch_size log_every "
        "global_batch_tokens micro_batch_tokens eval_batch_size max_eval_batches max_bad_steps "
        "keep_every early_stopping_patience pipeline_parallel tensor_parallel skip_loss_spikes "
        "overfit_batches peak_flops histogram_every",
    )
    require_at_least(
        config,
        0,
        "num_workers learning_rate weight_decay warmup min_learning_rate max_grad_norm "
        "eval_every save_every save_every_epochs save_every_minutes keep_last "
        "sanity_eval_batches eval_every_epochs stop_after_minutes store_timeout",
    )
    for name, backends in BACKEND_SETTINGS.items():
        if backend not in backends and getattr(config, name) != getattr(TrainConfig, name):
            scripts = " or ".join(f"{owner}_train.py" for owner in backends)
            raise TrainerError(f"--{name} has no effect on the {backend} backend. Use {scripts}.")

    micro_size = None if config.micro_batch_size == "auto" else config.micro_batch_size
    contradictions = [
        (
            micro_size not in (None, UNSPLIT, type(config).micro_batch_size)
            and (micro_size or 0) > config.global_batch_size
            and not config.global_batch_tokens,
            f"--micro_batch_size {micro_size} is larger than "
            f"--global_batch_size {config.global_batch_size}.",
        ),
        (
            config.half_weights and config.precision == "fp32",
            "--half_weights needs --precision bf16 or fp16.",
        ),
        (
            config.fp8 and config.tensor_parallel > 1,
            "--fp8 cannot go with --tensor_parallel, which splits the same layers.",
        ),
        (
            config.resume_from and config.init_from,
            "Give --resume_from (the whole state) or --init_from (the weights), not both.",
        ),
        (
            config.overwrite and config.mode != "train",
            f"--overwrite deletes a run, so it cannot go with --mode {config.mode}.",
        ),
        (
            config.stop_at_step and config.mode != "train",
            f"--stop_at_step has no effect with --mode {config.mode}.",
        ),
        (
            config.use_best and not config.monitor,
            "--use_best needs a --monitor, such as eval/loss.",
        ),
        (
            config.eval_every_epochs == 0 or config.stop_after_minutes == 0,
            "--eval_every_epochs and --stop_after_minutes must be above 0.",
        ),
        (
            config.eval_every_epochs and config.eval_every not in (None, type(config).eval_every),
            "Give --eval_every (steps) or --eval_every_epochs, not both.",
        ),
        (
            config.sync_batch_norm and max(config.tensor_parallel, config.pipeline_parallel) > 1,
            "--sync_batch_norm needs each rank to run the whole model on samples of its own, so it "
            "cannot go with --tensor_parallel or --pipeline_parallel.",
        ),
        (
            config.early_stopping_patience and not config.monitor,
            "--early_stopping_patience needs a --monitor, such as eval/loss.",
        ),
        (
            config.ema_decay is not None and not 0 < config.ema_decay < 1,
            f"--ema_decay must lie between 0 and 1, not {config.ema_decay}.",
        ),
        (
            config.use_ema and config.ema_decay is None and config.mode == "train",
            "--use_ema needs an --ema_decay.",
        ),
        (
            config.min_learning_rate > config.learning_rate,
            "--min_learning_rate is above --learning_rate.",
        ),
        (
            config.warmup >= 1 and config.warmup != int(config.warmup),
            f"--warmup {config.warmup} is neither a whole number of steps nor a fraction below 1.",
        ),
        (
            config.global_batch_tokens and config.sampler not in ("random", "sequential"),
            "--global_batch_tokens works with --sampler random or sequential.",
        ),
        (
            config.profile_steps
            and not (
                len(config.profile_steps) == 2
                and 1 <= config.profile_steps[0] <= config.profile_steps[1]
            ),
            "--profile_steps takes a first and a last step, such as --profile_steps 10 12.",
        ),
    ]
    for found, message in contradictions:
        if found:
            raise TrainerError(message)
