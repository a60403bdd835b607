"""Every key of DeepSpeed's JSON, by its dotted path, and what the trainer does with it.

An entry of type `dict` stands for all of a section's keys that have no entry of their own.
"""

from typing import Any, Literal, NamedTuple


class Key(NamedTuple):
    treatment: Literal["passed", "checked", "ignored", "refused"]
    type: type
    reason: str = ""
    stages: tuple[int, ...] = (0, 1, 2, 3)
    """Under any other ZeRO stage, DeepSpeed does not read it."""
    harmless: Any = None
    """The one value of a refused key that asks for nothing."""


def passed(kind: type, *stages: int) -> Key:
    """DeepSpeed gets it. The tests train with it beside a plain loop."""
    return Key("passed", kind, stages=stages or (0, 1, 2, 3))


def checked(kind: type) -> Key:
    """A flag decides it, and settings.py makes sure that the two agree."""
    return Key("checked", kind)


def ignored(kind: type, reason: str) -> Key:
    """DeepSpeed does not get it, and a notice says so."""
    return Key("ignored", kind, reason)


def refused(kind: type, reason: str, *stages: int, unless: Any = None) -> Key:
    return Key("refused", kind, reason, stages or (0, 1, 2, 3), unless)


def _use(flag: str) -> Key:
    return refused(dict, f"use {flag}, which works the same way on every backend")


UPDATE = "the trainer makes the update, with your optimizer"
SCALE = "the trainer scales the loss itself"
SAVING = "the trainer writes the checkpoints, always with whole weights"
LOGGING = "the trainer does the logging: see --loggers, --log_every and --profile_steps"
DATA = "the trainer makes the batches"
NVME = "nothing is offloaded to NVMe"
UNITS = "ZeRO-3 is shown whole blocks, which --blocks names"
UNUSED = "DeepSpeed does not use it when it trains this way"
ROUNDS = "it rounds the weights or gradients, so the update would not be a plain loop's"
MASTERS = "the optimizer steps fp32 masters"
SPLITS = "every rank must run whole samples through the whole model"
OWN_STEP = "it needs DeepSpeed's own optimizer step, and the trainer makes the update"
REMOVED = "DeepSpeed has removed this feature"

_TOP_LEVEL = {
    "train_batch_size": checked(int),
    "train_micro_batch_size_per_gpu": checked(int),
    "gradient_accumulation_steps": checked(int),
    "gradient_clipping": checked(float),
    "communication_data_type": checked(str),
    "bf16.enabled": checked(bool),
    "fp16.enabled": checked(bool),
    "optimizer": _use("--optimizer"),
    "scheduler": _use("--scheduler"),
    "torch_autocast": _use("--precision"),
    "amp": _use("--precision"),
    "activation_checkpointing": _use("--activation_checkpointing"),
    "pipeline": _use("--pipeline_parallel"),
    "tensor_parallel": _use("fsdp_train.py --tensor_parallel"),
    # Reduction and the update
    "prescale_gradients": passed(bool, 0),
    "gradient_predivide_factor": passed(float, 0),
    "gradient_allreduce_op": refused(
        str, "a sum would multiply the gradient by the number of ranks", unless="mean"
    ),
    "managed_gradient_accumulation": ignored(bool, UPDATE),
    "zero_allow_untested_optimizer": ignored(bool, UPDATE),
    "zero_force_ds_cpu_optimizer": ignored(bool, UPDATE),
    "disable_python_gc": ignored(bool, "only DeepSpeed's own step would collect garbage again"),
    "deterministic_mode": ignored(bool, "call torch.use_deterministic_algorithms yourself"),
    # Precision
    "bf16.check_grad_overflow": ignored(bool, UPDATE),
    "bf16.immediate_grad_update": ignored(bool, UPDATE),
    "bf16.bf16_master_weights_and_grads": refused(bool, MASTERS, unless=False),
    "bf16.bf16_optimizer_states": refused(bool, MASTERS, unless=False),
    "bfloat16": ignored(dict, "--precision and --half_weights decide the types"),
    "fp16.auto_cast": ignored(bool, "--precision and --half_weights decide the types"),
    "fp16.loss_scale": ignored(float, SCALE),
    "fp16.initial_scale_power": ignored(int, SCALE),
    "fp16.loss_scale_window": ignored(int, SCALE),
    "fp16.hysteresis": ignored(int, SCALE),
    "fp16.consecutive_hysteresis": ignored(bool, SCALE),
    "fp16.min_loss_scale": ignored(float, SCALE),
    "fp16.fp16_master_weights_and_grads": refused(bool, MASTERS, unless=False),
    "data_types": ignored(dict, "--precision and --half_weights decide the types"),
    "quantization": ignored(dict, UNUSED),
    "quantization.enabled": refused(bool, ROUNDS, unless=False),
    "weight_quantization": ignored(dict, UNUSED),
    # Other ways to run the model
    "sequence_parallel_size": refused(int, SPLITS, unless=1),
    "data_parallel_size": ignored(int, UNUSED),
    "seq_parallel_communication_data_type": ignored(str, UNUSED),
    "expert_parallel": ignored(dict, UNUSED),
    "expert_parallel.enabled": refused(bool, SPLITS, unless=False),
    "use_data_before_expert_parallelism": ignored(bool, UNUSED),
    "hybrid_engine": ignored(dict, "DeepSpeed is shown the parameters, and not the model"),
    "compile": ignored(dict, "--compile compiles the model"),
    "autotuning": ignored(dict, "the flags decide the batch sizes and the stage"),
    "disable_allgather": ignored(bool, UNUSED),
    "allgather_size": ignored(int, UNUSED),
    "vocabulary_size": ignored(int, UNUSED),
    # Data, checkpoints and logging
    "data_efficiency": ignored(dict, DATA),
    "dataloader_drop_last": ignored(bool, DATA),
    "checkpoint": ignored(dict, SAVING),
    "datastates_ckpt": ignored(dict, SAVING),
    "aio": ignored(dict, NVME),
    "steps_per_print": ignored(float, LOGGING),
    "wall_clock_breakdown": ignored(bool, LOGGING),
    "memory_breakdown": ignored(bool, LOGGING),
    "dump_state": ignored(bool, LOGGING),
    "log_level": ignored(object, LOGGING),
    "timers": ignored(dict, LOGGING),
    "flops_profiler": ignored(dict, LOGGING),
    "comms_logger": ignored(dict, LOGGING),
    "tensorboard": ignored(dict, LOGGING),
    "wandb": ignored(dict, LOGGING),
    "comet": ignored(dict, LOGGING),
    "csv_monitor": ignored(dict, LOGGING),
    # Old files have these
    "fp32_allreduce": ignored(bool, REMOVED),
    "sparse_gradients": refused(bool, REMOVED, unless=False),
    "graph_harvesting": refused(bool, REMOVED, unless=False),
    "compression_training": refused(dict, REMOVED),
    "curriculum_learning": refused(dict, REMOVED),
    "eigenvalue": refused(dict, REMOVED),
    "elasticity": refused(dict, REMOVED),
    "nebula": refused(dict, REMOVED),
    "progressive_layer_drop": refused(dict, REMOVED),
    "quantize_training": refused(dict, REMOVED),
    "sparse_attention": refused(dict, REMOVED),
}

_ZERO = {
    "stage": checked(int),
    # Buckets and collectives
    "reduce_bucket_size": passed(int, 1, 2, 3),
    "contiguous_gradients": passed(bool, 1, 2, 3),
    "overlap_comm": passed(bool, 1, 2, 3),
    "reduce_scatter": passed(bool, 1, 2, 3),
    "allgather_bucket_size": passed(int, 1, 2),
    "use_multi_rank_bucket_allreduce": passed(bool, 1, 2),
    "round_robin_gradients": passed(bool, 1, 2),
    "parameter_alignment": passed(bool, 1, 2),
    "allgather_partitions": ignored(bool, UNUSED),
    "legacy_stage1": ignored(bool, UNUSED),
    "ignore_unused_parameters": ignored(bool, "an unused parameter is always left as it is"),
    "compute_grad_norm": ignored(bool, UPDATE),
    "retain_gpu_grad_partition_until_step": ignored(bool, UPDATE),
    "save_muon_momentum_buffer_in_memory": ignored(bool, UPDATE),
    # ZeRO-3
    "sub_group_size": passed(int, 3),
    "stage3_prefetch_bucket_size": passed(int, 3),
    "stage3_param_persistence_threshold": passed(int, 3),
    "stage3_model_persistence_threshold": passed(int, 3),
    "stage3_max_live_parameters": passed(int, 3),
    "stage3_max_reuse_distance": passed(int, 3),
    "stage3_use_all_reduce_for_fetch_params": passed(bool, 3),
    "stage3_allgather_sequential": passed(bool, 3),
    "enable_sanity_checks": passed(bool, 3),
    "stage3_module_granularity_threshold": ignored(int, UNITS),
    "zero_hpz_partition_size": ignored(int, "to shard within groups, use FSDP's --shard_size"),
    "leaf_module": ignored(dict, UNITS),
    "memory_efficient_linear": ignored(bool, UNITS),
    "override_module_apply": ignored(bool, UNITS),
    "log_trace_cache_warnings": ignored(bool, LOGGING),
    "zero_quantized_weights": refused(bool, ROUNDS, 3, unless=False),
    "zero_quantized_nontrainable_weights": refused(bool, ROUNDS, 3, unless=False),
    "zero_quantized_gradients": refused(bool, ROUNDS, 3, unless=False),
    # Offload
    "offload_optimizer.device": checked(str),
    "offload_optimizer.pin_memory": passed(bool),
    "offload_optimizer.ratio": ignored(float, "all of the optimizer is offloaded"),
    "offload_optimizer.nvme_path": ignored(str, NVME),
    "offload_optimizer.buffer_count": ignored(int, NVME),
    "offload_optimizer.pipeline_read": ignored(bool, NVME),
    "offload_optimizer.pipeline_write": ignored(bool, NVME),
    "offload_optimizer.fast_init": ignored(bool, NVME),
    "offload_optimizer.cpuadam_cores_perc": ignored(float, UPDATE),
    "offload_optimizer.super_offload": refused(bool, OWN_STEP, 3, unless=False),
    "offload_param.device": checked(str),
    "offload_param.pin_memory": passed(bool),
    "offload_param.nvme_path": ignored(str, NVME),
    "offload_param.buffer_count": ignored(int, NVME),
    "offload_param.buffer_size": ignored(int, NVME),
    "offload_param.max_in_cpu": ignored(int, NVME),
    "cpu_offload": passed(bool, 1, 2, 3),
    "cpu_offload_param": passed(bool, 3),
    "cpu_offload_use_pin_memory": ignored(bool, UNUSED),
    "zenflow": refused(dict, OWN_STEP),
    "reflow": refused(dict, OWN_STEP),
    # Checkpoints
    "stage3_gather_16bit_weights_on_model_save": ignored(bool, SAVING),
    "stage3_gather_fp16_weights_on_model_save": ignored(bool, SAVING),
    "load_from_fp32_weights": ignored(bool, SAVING),
    "elastic_checkpoint": ignored(bool, SAVING),
    "pipeline_loading_checkpoint": ignored(bool, SAVING),
    # Old files have these
    "mics_shard_size": refused(int, REMOVED, unless=-1),
    "mics_hierarchical_params_gather": refused(bool, REMOVED, unless=False),
    "zeropp_loco_param": refused(dict, REMOVED),
}

KEYS = _TOP_LEVEL | {f"zero_optimization.{name}": key for name, key in _ZERO.items()}

ALIASES = {
    path.replace(".stage3_", "."): path
    for path in KEYS
    if ".stage3_" in path and "fp16" not in path
}
"""DeepSpeed also takes these without their `stage3_`."""
