"""Merge the flags with a DeepSpeed JSON file. Where the two disagree, neither wins."""

import json
from typing import Any

from ...config import TrainConfig
from ...distributed.world import World
from ...errors import TrainerError
from . import json_file
from .keys import KEYS

_BUCKET = 2**22  # elements. DeepSpeed's default reserves 2 GB, whatever the model's size.
_DEFAULTS = {
    "zero_optimization.reduce_bucket_size": _BUCKET,
    "zero_optimization.allgather_bucket_size": 2**27,
    "zero_optimization.stage3_prefetch_bucket_size": _BUCKET,
    "zero_optimization.stage3_param_persistence_threshold": 0,
    "zero_optimization.stage3_max_reuse_distance": 0,
    "zero_optimization.sub_group_size": 2**24,
    # These concern the optimizer that DeepSpeed is shown, which is never stepped.
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
}
_MAY_BE_ZERO = ("threshold", "distance", "prefetch_bucket_size", "live_parameters", "group_size")


class EngineSettings:
    """DeepSpeed's settings, held by dotted path."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        file = config.deepspeed_config
        self.values = json_file.read(file) if file else {}
        self.stage: int = self._pick_stage()
        self.values = json_file.effective(file, self.values, self.stage)
        self._pick_offload()
        self._check_communication_type()
        self._agree("gradient_clipping", config.max_grad_norm, "--max_grad_norm")
        for precision in ("bf16", "fp16"):
            wanted = config.half_weights and config.precision == precision
            self._agree(f"{precision}.enabled", wanted, "--precision with --half_weights")
        if config.half_weights:
            if self.stage == 0 or config.pipeline_parallel > 1:
                raise TrainerError(
                    "Under DeepSpeed, --half_weights needs --zero_stage 1, 2 or 3 and no pipeline. "
                    "--precision alone works everywhere."
                )
            if config.precision == "fp16":
                self.values["fp16.loss_scale"] = 1.0  # the trainer scales the loss itself

    def for_engine(self, world: World) -> dict[str, Any]:
        config, data_size = self.config, world.data_size
        micro_size: Any = config.micro_batch_size or config.global_batch_size
        rounds = -(-config.global_batch_size // (micro_size * data_size))
        if config.mode == "train":
            self._agree("train_batch_size", config.global_batch_size, "--global_batch_size")
            self._agree("train_micro_batch_size_per_gpu", micro_size, "--micro_batch_size")
            self._agree("gradient_accumulation_steps", rounds, "the batch sizes and ranks")
        given = {path: value for path, value in self.values.items() if value != "auto"}
        offloads = [path for path in given if path.endswith(".device")]
        values = {
            **_DEFAULTS,
            **{
                path.replace(".device", ".pin_memory"): world.device.type != "cpu"
                for path in offloads
            },
            **given,
            # The trainer weighs the micro-batches and marks each step's last one.
            "train_batch_size": micro_size * data_size,
            "train_micro_batch_size_per_gpu": micro_size,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 0.0,  # the trainer clips, as on the other backends
        }
        if unfilled := set(self.values) - set(values):
            raise json_file.cannot_be_auto(config.deepspeed_config, sorted(unfilled))
        self._check_sizes(given)
        nested: dict[str, Any] = {}
        for path, value in values.items():
            *sections, key = path.split(".")
            inner = nested
            for section in sections:
                inner = inner.setdefault(section, {})
            inner[key] = value
        return nested

    def _pick_stage(self) -> int:
        config = self.config
        stage = config.zero_stage
        if stage is None:
            stage = self.values.get("zero_optimization.stage", "auto")
        if stage == "auto":
            stage = (
                1 if config.pipeline_parallel > 1 else 3 if config.offload == "parameters" else 2
            )
        if stage not in (0, 1, 2, 3):
            raise TrainerError(f"{config.deepspeed_config}: there is no ZeRO stage {stage!r}.")
        self._agree("zero_optimization.stage", stage, "--zero_stage")
        if config.pipeline_parallel > 1 and stage > 1:
            raise TrainerError(
                f"A pipeline cannot run with ZeRO-{stage}. The nearest layout that works is "
                f"--pipeline_parallel {config.pipeline_parallel} --zero_stage 1."
            )
        return int(stage)

    def _pick_offload(self) -> None:
        offload = self.config.offload
        wanted = {
            "optimizer": bool(offload),
            "param": offload == "parameters" or (offload is True and self.stage == 3),
        }
        for part, old_name in zip(wanted, ("cpu_offload", "cpu_offload_param"), strict=True):
            if self.values.pop(f"zero_optimization.{old_name}", False):
                self._agree(f"zero_optimization.offload_{part}.device", "cpu", old_name)
        for (part, is_wanted), least_stage in zip(wanted.items(), (1, 3), strict=True):
            path = f"zero_optimization.offload_{part}.device"
            if offload or self.values.get(path, "auto") == "auto":
                self._agree(path, "cpu" if is_wanted else "none", "--offload")
            if self.values[path] == "none":
                self.values = {k: v for k, v in self.values.items() if f".offload_{part}." not in k}
            elif self.values[path] != "cpu":
                raise TrainerError(f'{path} must be "cpu" or "none": checkpoints cannot read NVMe.')
            elif self.stage < least_stage or self.config.pipeline_parallel > 1:
                raise TrainerError(
                    f"This --offload needs at least --zero_stage {least_stage}, and no pipeline."
                )

    def _check_communication_type(self) -> None:
        config, written = self.config, self.values.get("communication_data_type", "auto")
        if written.lower() not in ("auto", "fp32", config.precision):
            raise TrainerError(
                f'{config.deepspeed_config} sets communication_data_type to "{written}", which '
                f'would round the gradients of --precision {config.precision}. Write "fp32".'
            )

    def _check_sizes(self, given: dict[str, Any]) -> None:
        file = self.config.deepspeed_config
        for path, value in given.items():
            is_size = KEYS[path].treatment == "passed" and KEYS[path].type is not bool
            if is_size and (value < 0 or (value == 0 and not path.endswith(_MAY_BE_ZERO))):
                raise TrainerError(f"{file}: {path} is too small at {value}.")

    def _agree(self, path: str, value: Any, decided_by: str) -> None:
        written = self.values.get(path, "auto")
        if written not in ("auto", value):
            raise TrainerError(
                f"{self.config.deepspeed_config} sets {path} to {json.dumps(written)}, but it is "
                f'{json.dumps(value)} according to {decided_by}. Make them agree, or write "auto".'
            )
        self.values[path] = value
