"""The costly cases of tests that otherwise run sooner, each by a part of its id."""

# Left out of the README's suite.
SLOW = (
    "test_is_right_or_refused[zero2-",
    "test_a_sound_trainer_passes_and_no_folder_is_written",
    "test_own_step.py::test_equals_a_plain_loop[zero3-2-",
    "test_a_model_overfits_two_samples_and_then_stops_on_every_backend",
    "test_acts_as_in_one_process[fsdp tensor-",
    "test_the_script_passes_a_signal_on_and_waits_for_the_save",
    "test_a_script_shows_an_error_once_and_without_the_launchers_traceback",
    "test_a_moved_run_predicts_alike_on_every_backend_without_its_training_file",
    "test_the_same_set_up_resumes_bit_for_bit[fsdp-offload-",
    "test_the_same_set_up_resumes_bit_for_bit[zero2-offload-",
    "test_the_decoder_equals_one_process[tensor 2 x",
    "its_checkpoints_cross_over[pipeline 2 x",
    "its_checkpoints_cross_over[hybrid",
    "test_same_step_resume_across_backends_and_export[lora0-gpt2",
    "test_same_step_resume_across_backends_and_export[lora1-opt",
    *(f"test_speed.py::test_{name}" for name in ("blocks_and", "every_backend", "padding_free")),
    *(f"test_queued_update.py::test_{name}" for name in ("the_bits", "a_write", "the_device")),
    "test_the_search_leaves_no_trace_and_its_size_is_kept",
    "test_the_flag_works_with_a_config_that_declares_a_number",
    "test_the_command_line_destroys_the_process_group",
)

# Left out of CI too. Run them before a release, and after raising a dependency's bound.
SWEEP = (
    *(f"test_is_right_or_refused[zero{stage}-" for stage in (0, 1)),
    *(f"test_the_same_set_up_resumes_bit_for_bit[{each}-" for each in ("zero0", "zero3-offload")),
    *(f"dropout_and_augmentation[{each}-offload" for each in ("fsdp", "zero1", "zero3")),
    "its_checkpoints_cross_over[tensor 2 x",
    "test_same_step_resume_across_backends_and_export[lora1-gpt2",
    "test_same_step_resume_across_backends_and_export[lora0-opt",
    *(f"test_the_shipped_tasks_pass[{task}" for task in ("classify", "pretrain", "finetune")),
    *(f"test_a_planted_mistake_is_caught[{name}" for name in ("batch norm", "unseeded")),
    "test_a_crash_leaves_the_other_backends_their_rows",
    *(f"in_place_and_in_a_copy[{backend}" for backend in ("cpu", "fsdp", "deepspeed")),
    *(f"test_each_configuration_runs[{b}: predict, 2" for b in ("ddp", "fsdp", "deepspeed")),
    "test_each_configuration_runs[fsdp: train, 2",
    *(f"test_equals_a_plain_loop[{each}-" for each in ("fsdp-3", "zero3-3", "zero1-3", "zero3-1")),
    *(f"test_the_bits_are_those_of_one_process[{each}-" for each in ("fsdp-3", "ddp-4")),
    *(f"test_acts_as_in_one_process[{each} offload" for each in ("fsdp", "zero2", "zero3")),
    *(f"test_acts_as_in_one_process[{each} half" for each in ("ddp", "zero3")),
    "test_an_adapter_is_scored_by_lm_eval_on_a_local_file",
    "test_a_new_project_builds_and_sets_itself_up",
)

# What `sh scripts/test.sh -m gpu` runs, beside the tests that are marked so themselves.
_ONE_OF_EACH = ("cpu-1", "ddp-2", "fsdp-2", "zero2-2", "zero3-2")
GPU = (
    *(f"test_equals_a_plain_full_batch_loop[{each}]" for each in _ONE_OF_EACH),
    *(f"test_equals_a_plain_full_batch_loop[{each}]" for each in ("fsdp-1", "zero0-2", "zero1-2")),
    *(f"test_equals_a_plain_full_batch_loop[{each}-offload-3]" for each in ("fsdp", "zero3")),
    *(f"dropout_and_augmentation[{each}]" for each in ("ddp", "fsdp", "zero2")),
    *(f"test_recomputing_and_compiling_change_nothing[option0-{each}" for each in ("cpu", "fsdp")),
    *(f"stays_near_fp32[True-{each}" for each in ("bf16-fsdp", "bf16-zero3", "fp16-zero2")),
    *(f"stays_near_fp32[False-{each}" for each in ("bf16-cpu", "fp16-ddp")),
    *(f"resumes_bit_for_bit[{each}]" for each in ("cpu-1", "ddp-3", "fsdp-3", "zero3-3")),
    "test_one_run_is_handed_from_backend_to_backend_in_mid_epoch",
    "test_a_run_in_format_1_still_opens[fsdp",
    *(f"test_examples.py::test_{name}" for name in ("mean_teacher", "gan", "staged_finetuning")),
    "test_the_forecast_saves_the_same_weights_on_every_backend",
    "test_mixtures_and_batch_schedules_keep_the_promises",
    "test_an_encoder_takes_the_same_step_on_each_backend_and_is_exported",
    "test_same_step_resume_across_backends_and_export[lora1-llama",
)
