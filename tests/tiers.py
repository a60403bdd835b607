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
