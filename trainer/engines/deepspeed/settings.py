"""Merge the flags with a DeepSpeed JSON file. Where the two disagree, neither wins."""

import json
import math
from typing import Any, cast

import torch

from ...config import TrainConfig
from ...errors import TrainerError
from . import json_file
from .json_file import Values
from .keys import PASSED, ZERO

_BUCKET_ELEMENTS = 2**22  # DeepSpeed's default reserves 2 GB, whatever the model's size.
_DEFAULTS = {
    ZERO + "reduce_bucket_size": _BUCKET_ELEMENTS,
    ZERO + "allgather_bucket_size": 2**27,
    ZERO + "stage3_prefetch_bucket_size": _BUCKET_ELEMENTS,
    ZERO + "stage3_param_persistence_threshold": 0,
    ZERO + "stage3_max_reuse_distance": 0,
    ZERO + "sub_group_size": 2**24,
    # These concern the optimizer that DeepSpeed is shown, which is never stepped.
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
}
_MUST_BE_POSITIVE = (
    "gradient_predivide_factor",
    ZERO + "reduce_bucket_size",
    ZERO + "allgather_bucket_size",
)


class EngineSettings:
    """DeepSpeed's settings. What needs no world is checked here, before the ranks connect."""

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._file = config.deepspeed_config
        self._values: Values = json_file.read(self._file) if self._file else {}
        self.stage = self._pick_stage()
        if self._file:
            self._values = json_file.keep_acting(self._file, self._values, self.stage)
        self._check_sizes()
        self._pick_offloads()
        self._check_communication_type()
        self._agree("gradient_clipping", config.max_grad_norm, "--max_grad_norm")
        self._pick_weight_type()

    def for_engine(self, data_size: int, device: torch.device) -> dict[str, Any]:
        """The config for `deepspeed.initialize`, where `data_size` ranks share each batch."""
        config = self._config
        micro_batch_size = cast(int, config.micro_batch_size or config.global_batch_size)
        if config.mode == "train":
            rounds = math.ceil(config.global_batch_size / (micro_batch_size * data_size))
            self._agree("train_batch_size", config.global_batch_size, "--global_batch_size")
            self._agree("train_micro_batch_size_per_gpu", micro_batch_size, "--micro_batch_size")
            self._agree("gradient_accumulation_steps", rounds, "the batch sizes and ranks")

        values: Values = dict(_DEFAULTS)
        for section in (ZERO + "offload_optimizer", ZERO + "offload_param"):
            if f"{section}.device" in self._values:
                values[f"{section}.pin_memory"] = device.type != "cpu"
        for path, value in self._values.items():
            if value != "auto":
                values[path] = value
            elif path in PASSED and path not in values:
                raise json_file.cannot_be_auto(self._file, path)
        # The trainer weighs the micro-batches and marks each step's last one, so DeepSpeed does
        # not count them. The trainer also clips, as on the other backends.
        values["train_batch_size"] = micro_batch_size * data_size
        values["train_micro_batch_size_per_gpu"] = micro_batch_size
        values["gradient_accumulation_steps"] = 1
        values["gradient_clipping"] = 0.0
        return _nested(values)

    def _pick_stage(self) -> int:
        config = self._config
        has_pipeline = config.pipeline_parallel > 1
        written = self._values.get(ZERO + "stage", "auto")
        if config.zero_stage is not None:
            stage = int(config.zero_stage)
        elif written != "auto":
            stage = written
        elif has_pipeline:
            stage = 1
        elif config.offload == "parameters":
            stage = 3
        else:
            stage = 2
        if stage not in (0, 1, 2, 3):
            raise TrainerError(f"{self._file}: there is no ZeRO stage {stage!r}.")
        self._agree(ZERO + "stage", stage, "--zero_stage")
        if has_pipeline and stage > 1:
            raise TrainerError(
                f"A pipeline cannot run with ZeRO-{stage}. The nearest layout that works is "
                f"--pipeline_parallel {config.pipeline_parallel} --zero_stage 1."
            )
        return stage

    def _check_sizes(self) -> None:
        for path, value in self._values.items():
            if path not in PASSED or value == "auto":
                continue
            if value < 0 or (value == 0 and path in _MUST_BE_POSITIVE):
                raise TrainerError(f"{self._file}: {path} is too small at {value}.")

    def _pick_offloads(self) -> None:
        offload = self._config.offload
        # A bare --offload moves all that the stage can.
        moves_parameters = offload == "parameters" or (offload is True and self.stage == 3)
        self._pick_offload("offload_optimizer", "cpu_offload", bool(offload), least_stage=1)
        self._pick_offload("offload_param", "cpu_offload_param", moves_parameters, least_stage=3)

    def _pick_offload(self, name: str, old_name: str, is_wanted: bool, least_stage: int) -> None:
        """`is_wanted` is what --offload says. Without that flag, the file decides."""
        path = f"{ZERO}{name}.device"
        if self._values.pop(ZERO + old_name, False) is True:
            self._agree(path, "cpu", old_name)
        if self._config.offload or self._values.get(path, "auto") == "auto":
            self._agree(path, "cpu" if is_wanted else "none", "--offload")

        if self._values[path] == "none":
            del self._values[path]
            self._values.pop(f"{ZERO}{name}.pin_memory", None)
        elif self._values[path] != "cpu":
            raise TrainerError(f'{path} must be "cpu" or "none": checkpoints cannot read NVMe.')
        elif self.stage < least_stage or self._config.pipeline_parallel > 1:
            raise TrainerError(
                f"This --offload needs at least --zero_stage {least_stage}, and no pipeline."
            )

    def _check_communication_type(self) -> None:
        precision = self._config.precision
        written = self._values.get("communication_data_type", "auto")
        if written.lower() not in ("auto", "fp32", precision):
            raise TrainerError(
                f'{self._file} sets communication_data_type to "{written}", which '
                f'would round the gradients of --precision {precision}. Write "fp32".'
            )

    def _pick_weight_type(self) -> None:
        config = self._config
        for precision in ("bf16", "fp16"):
            is_wanted = config.half_weights and config.precision == precision
            self._agree(f"{precision}.enabled", is_wanted, "--precision with --half_weights")
        if not config.half_weights:
            return
        if self.stage == 0 or config.pipeline_parallel > 1:
            raise TrainerError(
                "Under DeepSpeed, --half_weights needs --zero_stage 1, 2 or 3 and no pipeline. "
                "--precision alone works everywhere."
            )
        if config.precision == "fp16":
            self._values["fp16.loss_scale"] = 1.0  # The trainer scales the loss itself.

    def _agree(self, path: str, value: object, decided_by: str) -> None:
        """Set `path` to `value`, and refuse a file that says otherwise."""
        written = self._values.get(path, "auto")
        if written not in ("auto", value):
            raise TrainerError(
                f"{self._file} sets {path} to {json.dumps(written)}, but it is "
                f'{json.dumps(value)} according to {decided_by}. Make them agree, or write "auto".'
            )
        self._values[path] = value


def _nested(values: Values) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, value in values.items():
        *sections, name = path.split(".")
        inner = nested
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[name] = value
    return nested
