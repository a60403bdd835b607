"""Every setting of the library. A field is a flag, and the string under it is its help.

fields.py explains the keywords of `setting`. A new field takes `kw_only=True`, so that it does not
shift the positional arguments of the fields after it.
"""

import os
from dataclasses import dataclass
from typing import Any, Literal

from .fields import setting, traits_of
from .origins import KnowsOrigins

UNSPLIT = 2**31
"""A `micro_batch_size` that splits no batch, even one that is larger than `global_batch_size`."""

SamplerName = Literal["random", "sequential", "length_grouped", "bucket"]
SchedulerName = Literal[
    "constant", "linear", "cosine", "one_cycle", "inverse_sqrt", "wsd", "plateau", "cooldown"
]


def _loggers_from_environment() -> list[str]:
    return os.getenv("SAMESTEP_LOGGERS", "").split()


@dataclass
class TrainConfig(KnowsOrigins):
    """Subclass this, as a dataclass, to add flags or change defaults."""

    # Run
    task: str | None = setting(None, may_change_on_resume=False, is_published=True)
    """Which of the entry script's tasks to run."""
    mode: Literal["train", "eval", "predict", "export", "replay", "check"] = setting(
        "train", is_stored=False
    )
    """What to do. `check` tests that every backend takes the same steps with your code."""
    output_dir: str | None = setting(None, is_inherited=False, is_per_machine=True)
    """The run's folder, or a URL such as s3://bucket/run. Naming it again continues the run."""
    overwrite: bool = setting(False, is_stored=False)
    """Start afresh. The run in `output_dir` is kept aside until the new one is complete."""
    resume_from: str | None = setting(None, changes_result=False)
    """Another run's folder or checkpoint, to continue in this run's folder."""
    rewind_to: int | None = setting(
        None, changes_result=False, qualifies="resume_from", kw_only=True
    )
    """Branch off the run in `resume_from` after this step, also if it has no checkpoint of that."""
    skip_steps: list[int] = setting(default_factory=list, kw_only=True)
    """Leave out the batches of these steps. The later steps keep their numbers and batches."""
    new_data: bool = setting(False, is_stored=False, kw_only=True)
    """Let a branch have another dataset, seed, sampler or batch size than its parent."""
    replay_step: int | None = setting(None, is_stored=False, kw_only=True)
    """The step whose samples `--mode replay` scores."""
    init_from: str | None = setting(None, changes_result=False, alternative_to="resume_from")
    """A run's folder, a checkpoint or a safetensors file, from which to take the weights alone."""
    seed: int = setting(0, may_change_on_resume=False, is_published=True)
    """Decides the initial weights, the order of the samples, augmentation and dropout."""
    deterministic: bool = setting(False, builds_engine=True, kw_only=True)
    """The same bits on any number of ranks, and across a resume, for one `micro_batch_size`."""
    # A finished run has rules of its own for a new limit, in run/resuming.py.
    max_epochs: int | None = setting(None, changes_result=False)
    """Train this many epochs. With `max_steps` too, the first limit reached ends the run."""
    max_steps: int | None = setting(None, changes_result=False, alternative_to="max_epochs")
    """Train this many global batches. With neither limit set: one epoch, or the task's default."""
    stop_at_step: int | None = setting(None, is_stored=False)
    """Save and exit after this step, leaving the schedule as it is."""
    stop_after_minutes: float | None = setting(None, is_stored=False, kw_only=True)
    """A time limit for this launch: then save and exit. The same command continues."""
    timeout: float = setting(600.0, is_per_machine=True)
    """Seconds that a rank waits for the others before it ends the job."""
    store_timeout: float = setting(120.0, is_per_machine=True, kw_only=True)
    """Seconds for which a request to a store, such as S3, is retried before the job ends."""
    debug: bool = setting(False, is_stored=False)
    """For breakpoints: no loader workers, no wandb, and a timeout of a day."""
    quiet: bool = setting(False, is_stored=False, kw_only=True)
    """Print only notices, warnings and errors."""

    # Data
    # The data may move. A resumed run compares its content, and not its path.
    train_data: str | None = setting(None, changes_result=False)
    """Where the training data is."""
    eval_data: str | None = None
    """Where the evaluation data is."""
    predict_data: str | None = setting(None, changes_result=False)
    """Where the inputs of `--mode predict` are."""
    sampler: SamplerName = setting("random", may_change_on_resume=False)
    """How global batches are picked. The last two need a dataset with `lengths`."""
    num_workers: int = setting(0, is_per_machine=True)
    """Processes per rank that load batches ahead. They start anew in each epoch."""
    drop_last: bool = setting(False, may_change_on_resume=False, kw_only=True)
    """Leave out an epoch's last batch if it is short. Evaluation still sees every sample."""
    overfit_batches: int | None = setting(None, kw_only=True)
    """Train on only the first so many batches, over and over, to see that the model can learn."""

    # Batch
    global_batch_size: int = setting(32, may_change_on_resume=False, is_published=True)
    """Samples per optimizer step, over all ranks."""
    micro_batch_size: int | Literal["auto"] | None = setting(
        None, changes_result=False, is_published=True
    )
    """Samples per forward pass. auto: the most that fit. Unset: an even share. Kept on resume."""
    global_batch_tokens: int | None = setting(None, may_change_on_resume=False)
    """Fill each step with up to this many tokens, in place of `global_batch_size` samples."""
    micro_batch_tokens: int | None = setting(None, is_published=True)
    """Also end a micro-batch before its padded size passes this many tokens."""
    eval_batch_size: int | None = setting(None, changes_result=False, is_published=True)
    """Samples per forward pass in evaluation and prediction. Unset: `micro_batch_size`."""
    max_eval_batches: int | None = None
    """Evaluate only this many batches of each set, counted over all ranks."""

    # Update
    optimizer: str = "adamw"
    """A class in torch.optim, in any letter case; muon_adamw; adamw_8bit; or an import path."""
    optimizer_args: dict[str, Any] = setting(default_factory=dict, qualifies="optimizer")
    """More arguments for the optimizer, such as '{momentum: 0.9}'."""
    learning_rate: float = 1e-3
    """The peak rate."""
    weight_decay: float = 0.0
    """Weight decay, for parameters with two or more dimensions."""
    decay_norms_and_biases: bool = False
    """Apply the weight decay to every parameter."""
    weight_decay_by_name: dict[str, float] = setting(default_factory=dict, kw_only=True)
    """Another decay for the parameters whose names match, such as '{"*embed*": 0}'."""
    scheduler: SchedulerName = "constant"
    """How the rate moves after the warm-up. `wsd` is warm-up, stable, decay."""
    scheduler_args: dict[str, Any] = setting(default_factory=dict, qualifies="scheduler")
    """Such as '{cycles: 3}', wsd's '{decay: 0.2}', cooldown's '{steps: 200}', or plateau's."""
    warmup: float = 0.0
    """Length of the warm-up: steps, or below 1 a fraction of the run."""
    min_learning_rate: float = 0.0
    """The rate never decays below this."""
    max_grad_norm: float = 0.0
    """Clip the global gradient norm to this. 0: off."""
    precision: Literal["fp32", "bf16", "fp16", "auto"] = setting(
        "fp32", builds_engine=True, is_published=True
    )
    """The type to autocast to. fp16 scales the loss. auto: a GPU's fastest, and fp32 on a CPU."""
    tf32: bool | None = setting(None, builds_engine=True, is_published=True, kw_only=True)
    """Let a GPU round fp32 products to TF32. Unset: as torch has it, in cuDNN's layers only."""
    fp8: bool = setting(False, kw_only=True)
    """Train the blocks' wide linear layers in 8 bits, through torchao. It wants `compile`."""
    half_weights: bool = setting(False, builds_engine=True, is_published=True)
    """Hold the weights in `precision` too. The optimizer keeps fp32 masters."""
    max_bad_steps: int = 10
    """Abort after this many dropped steps in a row."""
    skip_loss_spikes: float | None = None
    """Also drop a step whose loss is this many standard deviations above the recent mean."""
    ema_decay: float | None = None
    """Keep a moving average of the weights with this decay, such as 0.999."""
    ema_warmup: bool = setting(True, kw_only=True)
    """Begin with a lower decay, so that the initial weights soon leave the average."""
    use_ema: bool = setting(False, shapes_export=True, is_published=True)
    """Use the moving average for the final weights, the export, and eval and predict modes."""
    use_best: bool | None = setting(None, shapes_export=True, kw_only=True)
    """The run's result is its step with the best `monitor`, not its last. Unset: if it has one."""
    audit_export: bool = setting(True, changes_result=False, is_inherited=False, kw_only=True)
    """Load the export, and refuse it unless it gives the trained model's outputs."""
    sync_batch_norm: bool | None = setting(None, kw_only=True)
    """BatchNorm takes its statistics over all ranks. Unset: on, unless you choose a split."""
    per_micro_batch_loss: bool = setting(False, changes_result=False, kw_only=True)
    """The loss is meant to depend on the split, as with in-batch negatives. Do not audit it."""

    # Cadence
    log_every: int = setting(50, changes_result=False)
    """Steps between rows of training metrics."""
    eval_every: int | None = None
    """Steps between evaluations. Unset: after each epoch. 0: only when training completes."""
    eval_every_epochs: float | None = setting(None, alternative_to="eval_every", kw_only=True)
    """Epochs between evaluations, such as 5 or 0.25, in place of `eval_every`."""
    sanity_eval_batches: int = setting(2, changes_result=False, kw_only=True)
    """Try the evaluation on this many batches before a launch's first step. It changes nothing."""
    eval_at_start: bool = False
    """Also evaluate before the first step."""
    save_every: int | None = setting(None, changes_result=False)
    """Steps between checkpoints. Unset: see `save_every_epochs`. 0: never by steps."""
    save_every_epochs: int | None = setting(None, changes_result=False, alternative_to="save_every")
    """Epochs between checkpoints. Unset: 1, unless `save_every` is set."""
    save_every_minutes: float = setting(15.0, changes_result=False)
    """Also save when the last checkpoint is this old. 0: off."""
    background_save: bool = setting(True, changes_result=False)
    """Write checkpoints while training goes on, at the cost of a copy in host memory."""
    keep_last: int = setting(2, changes_result=False)
    """How many recent checkpoints to keep. 0: all."""
    keep_every: int | None = setting(None, changes_result=False)
    """Save a checkpoint that is never rotated out, every this many steps."""
    monitor: str | None = None
    """A logged metric, such as eval/loss, whose best checkpoint is kept."""
    monitor_mode: Literal["min", "max"] | None = setting(None, qualifies="monitor")
    """min or max. It is needed unless the name says which, as loss, accuracy and f1 do."""
    early_stopping_patience: int | None = None
    """Finish after this many values of the monitor in a row without a new best."""
    loggers: list[str] = setting(
        default_factory=_loggers_from_environment, is_inherited=False, is_per_machine=True
    )
    """Any of wandb and tensorboard, or none. Unset: SAMESTEP_LOGGERS, or none."""
    wandb_project: str | None = setting(None, changes_result=False)
    """The wandb project. Unset: WANDB_PROJECT, or samestep."""
    run_name: str | None = setting(None, changes_result=False, kw_only=True)
    """The run's name, for the loggers. Unset: WANDB_NAME, or its folder's."""
    run_group: str | None = setting(None, changes_result=False, kw_only=True)
    """A group of runs that belong together, for the loggers."""
    run_tags: list[str] = setting(default_factory=list, kw_only=True, changes_result=False)
    """Words to find the run by, for the loggers."""
    log_layer_norms: bool = setting(False, changes_result=False)
    """Log the gradient norm and the weight norm of each parameter."""
    histogram_every: int | None = setting(None, changes_result=False, kw_only=True)
    """Steps between histograms of each trained parameter's values and gradient."""
    peak_flops: float | None = setting(None, is_per_machine=True, kw_only=True)
    """One device's peak FLOP/s, for train/mfu. Unset: a known GPU's, in half precision."""
    profile_steps: list[int] = setting(
        default_factory=list, is_inherited=False, is_per_machine=True
    )
    """The first and last step of a torch.profiler trace."""

    # Scale
    blocks: list[str] = setting(default_factory=list, changes_result=False, is_published=True)
    """Class names or paths (layers.*) of the model's blocks, or none. Unset: repeated modules."""
    activation_checkpointing: bool | float = setting(False, changes_result=False)
    """Recompute each block in the backward pass, to save memory, or only a share such as 0.5."""
    compile: bool = setting(False, changes_result=False)
    """Run each block, and a language model's loss, through torch.compile."""
    compile_backend: str = setting("inductor", changes_result=False)
    """The back end of torch.compile."""
    compile_mode: str | None = setting(None, changes_result=False, kw_only=True)
    """The mode of torch.compile, such as max-autotune-no-cudagraphs."""
    offload: bool | Literal["optimizer", "parameters"] = setting(
        False, backends=("fsdp", "deepspeed")
    )
    """FSDP, DeepSpeed: keep the optimizer, or the parameters too, on the CPU. true: all it can."""
    zero_stage: Literal[0, 1, 2, 3] | None = setting(None, backends=("deepspeed",))
    """DeepSpeed: the ZeRO stage. Unset: the JSON's, else 2, or 1 with a pipeline."""
    deepspeed_config: str | None = setting(None, backends=("deepspeed",))
    """DeepSpeed: a JSON file, whose "auto" values are filled in from the flags."""
    pipeline_parallel: int = setting(1, backends=("deepspeed",))
    """DeepSpeed: the number of pipeline stages."""
    tensor_parallel: int = setting(1, backends=("fsdp",))
    """FSDP: the number of ranks that split each layer."""
    context_parallel: int = setting(1, backends=("fsdp",), kw_only=True)
    """FSDP: the number of ranks that split each sequence."""
    shard_size: int | Literal["node"] | None = setting(None, backends=("fsdp",))
    """FSDP: shard within groups of this many ranks, or each node, and replicate across them."""
    reshard_after_forward: bool = setting(True, backends=("fsdp",))
    """FSDP: false keeps the parameters gathered until the backward pass: faster, but larger."""


BACKEND_SETTINGS = {
    name: traits.backends for name, traits in traits_of(TrainConfig).items() if traits.backends
}
"""The library's settings that only some backends have, each with those backends."""
