"""The keys of DeepSpeed's JSON that the trainer accepts, by dotted path. Any other is refused."""

from typing import NamedTuple

ZERO = "zero_optimization."


class Key(NamedTuple):
    type: type
    stages: tuple[int, ...] = (0, 1, 2, 3)
    """The ZeRO stages under which DeepSpeed reads the key."""


CHECKED = {
    "train_batch_size": Key(int),
    "train_micro_batch_size_per_gpu": Key(int),
    "gradient_accumulation_steps": Key(int),
    "gradient_clipping": Key(float),
    "communication_data_type": Key(str),
    "bf16.enabled": Key(bool),
    "fp16.enabled": Key(bool),
    ZERO + "stage": Key(int),
    ZERO + "offload_optimizer.device": Key(str),
    ZERO + "offload_param.device": Key(str),
}
"""A flag decides each of these too, and settings.py makes sure that the two agree."""

PASSED = {
    "prescale_gradients": Key(bool, (0,)),
    "gradient_predivide_factor": Key(float, (0,)),
    ZERO + "reduce_bucket_size": Key(int, (1, 2, 3)),
    ZERO + "contiguous_gradients": Key(bool, (1, 2, 3)),
    ZERO + "overlap_comm": Key(bool, (1, 2, 3)),
    ZERO + "reduce_scatter": Key(bool, (1, 2, 3)),
    ZERO + "offload_optimizer.pin_memory": Key(bool, (1, 2, 3)),
    ZERO + "cpu_offload": Key(bool, (1, 2, 3)),
    ZERO + "allgather_bucket_size": Key(int, (1, 2)),
    ZERO + "use_multi_rank_bucket_allreduce": Key(bool, (1, 2)),
    ZERO + "round_robin_gradients": Key(bool, (1, 2)),
    ZERO + "parameter_alignment": Key(bool, (1, 2)),
    ZERO + "sub_group_size": Key(int, (3,)),
    ZERO + "enable_sanity_checks": Key(bool, (3,)),
    ZERO + "offload_param.pin_memory": Key(bool, (3,)),
    ZERO + "cpu_offload_param": Key(bool, (3,)),
    ZERO + "stage3_prefetch_bucket_size": Key(int, (3,)),
    ZERO + "stage3_param_persistence_threshold": Key(int, (3,)),
    ZERO + "stage3_model_persistence_threshold": Key(int, (3,)),
    ZERO + "stage3_max_live_parameters": Key(int, (3,)),
    ZERO + "stage3_max_reuse_distance": Key(int, (3,)),
    ZERO + "stage3_use_all_reduce_for_fetch_params": Key(bool, (3,)),
    ZERO + "stage3_allgather_sequential": Key(bool, (3,)),
}
"""DeepSpeed gets these. The tests train with each of them beside a plain loop."""

ACTING = CHECKED | PASSED

_IGNORED_BY_SECTION = {
    "": """
        steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers
        flops_profiler comms_logger tensorboard wandb comet csv_monitor
        checkpoint datastates_ckpt aio data_efficiency dataloader_drop_last
        bfloat16 data_types quantization weight_quantization fp32_allreduce
        managed_gradient_accumulation zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
        disable_python_gc deterministic_mode compile autotuning hybrid_engine
        data_parallel_size seq_parallel_communication_data_type expert_parallel
        use_data_before_expert_parallelism disable_allgather allgather_size vocabulary_size
    """,
    "bf16.": "check_grad_overflow immediate_grad_update",
    "fp16.": """
        auto_cast loss_scale initial_scale_power loss_scale_window min_loss_scale
        hysteresis consecutive_hysteresis
    """,
    ZERO: """
        allgather_partitions legacy_stage1 ignore_unused_parameters compute_grad_norm
        retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory
        stage3_module_granularity_threshold leaf_module zero_hpz_partition_size
        memory_efficient_linear override_module_apply log_trace_cache_warnings
        stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save
        load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint
        cpu_offload_use_pin_memory
    """,
    ZERO + "offload_optimizer.": """
        ratio nvme_path buffer_count pipeline_read pipeline_write fast_init cpuadam_cores_perc
    """,
    ZERO + "offload_param.": "nvme_path buffer_count buffer_size max_in_cpu",
}  # fmt: skip

IGNORED = {
    section + name for section, names in _IGNORED_BY_SECTION.items() for name in names.split()
}
"""Keys and whole sections for work that DeepSpeed does not do here. It never sees them."""

ZERO_3_FEATURES = (
    ZERO + "zero_quantized_weights",
    ZERO + "zero_quantized_nontrainable_weights",
    ZERO + "zero_quantized_gradients",
    ZERO + "offload_optimizer.super_offload",
)
"""Under any other stage DeepSpeed does not read these, so there they may be on."""

OFF_VALUES: dict[str, bool | int | str] = {
    "gradient_allreduce_op": "mean",
    "sequence_parallel_size": 1,
    "expert_parallel.enabled": False,
    "quantization.enabled": False,
    "sparse_gradients": False,
    "graph_harvesting": False,
    "bf16.bf16_master_weights_and_grads": False,
    "bf16.bf16_optimizer_states": False,
    "fp16.fp16_master_weights_and_grads": False,
    ZERO + "mics_shard_size": -1,
    ZERO + "mics_hierarchical_params_gather": False,
    **dict.fromkeys(ZERO_3_FEATURES, False),
}
"""Features that the trainer lacks. A file may name one, with the value that turns it off."""

FLAG_FOR_SECTION = {
    "optimizer": "--optimizer",
    "scheduler": "--scheduler",
    "torch_autocast": "--precision",
    "amp": "--precision",
    "activation_checkpointing": "--activation_checkpointing",
    "pipeline": "--pipeline_parallel",
    "tensor_parallel": "fsdp_train.py --tensor_parallel",
}
"""What the refusal of one of these sections suggests."""
