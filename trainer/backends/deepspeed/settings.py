"""Merge the flags with a DeepSpeed JSON file. Where the two disagree, neither wins."""

import json
from pathlib import Path
from typing import Any

from ...config import TrainConfig
from ...errors import TrainerError
from ...world import World

_BUCKET = 2**22  # elements. DeepSpeed's default reserves 2 GB, whatever the model's size.
_DEFAULTS = {
    "zero_optimization.reduce_bucket_size": _BUCKET,
    "zero_optimization.allgather_bucket_size": 2**27,
    "zero_optimization.stage3_prefetch_bucket_size": _BUCKET,
    "zero_optimization.stage3_param_persistence_threshold": 0,
    "zero_optimization.stage3_max_reuse_distance": 0,
    "zero_optimization.sub_group_size": 2**24,
    "zero_allow_untested_optimizer": True,  # the trainer makes its own check
    "zero_force_ds_cpu_optimizer": False,
}
_SET_BY_FLAGS = {
    "optimizer": "--optimizer",
    "scheduler": "--scheduler",
    "torch_autocast": "--precision",
    "amp": "--precision",
    "activation_checkpointing": "--activation_checkpointing",
    "pipeline": "--pipeline_parallel",
    "tensor_parallel": "fsdp_train.py --tensor_parallel",
}


class EngineSettings:
    """DeepSpeed's settings, held by dotted path."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.values = _flatten(_read(config.deepspeed_config)) if config.deepspeed_config else {}
        for section, flag in _SET_BY_FLAGS.items():
            if any(path.partition(".")[0] == section for path in self.values):
                raise TrainerError(
                    f'Remove "{section}" from {config.deepspeed_config} and use {flag}, which '
                    "works the same way on every backend."
                )
        self.stage: int = self._pick_stage()
        self._pick_offload()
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
            if config.precision == "bf16":
                self._agree("bf16.check_grad_overflow", True, "the guard against bad steps")
            else:
                self._agree("fp16.loss_scale", 1.0, "the trainer, which scales the loss itself")

    def for_engine(self, world: World) -> dict[str, Any]:
        config, data_size = self.config, world.data_size
        micro_size = config.micro_batch_size or config.global_batch_size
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
            raise TrainerError(
                f"{config.deepspeed_config}: no flag decides {', '.join(sorted(unfilled))}, so it "
                'cannot be "auto". Give it a value or remove it.'
            )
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

    def _agree(self, path: str, value: Any, decided_by: str) -> None:
        written = self.values.get(path, "auto")
        if written not in ("auto", value):
            raise TrainerError(
                f"{self.config.deepspeed_config} sets {path} to {json.dumps(written)}, but it is "
                f'{json.dumps(value)} according to {decided_by}. Make them agree, or write "auto".'
            )
        self.values[path] = value


def _read(path: str) -> dict[str, Any]:
    try:
        settings = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise TrainerError(f"Cannot read --deepspeed_config {path}: {error}") from None
    if not isinstance(settings, dict):
        raise TrainerError(f"--deepspeed_config {path} must hold a JSON object.")
    return settings


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat.update(_flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat
