"""samestep: one PyTorch training loop that takes the same step on every backend."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "1.0.0"

from .base import Trainer
from .batching import already_collated
from .callbacks import Callback, EarlyStopping, MovingAverage
from .config import TrainConfig, require_at_least
from .cpu import CPUTrainer
from .ddp import DDPTrainer
from .deepspeed import DeepSpeedTrainer
from .errors import Interrupted, TrainerError, notify, require_extra
from .layout import PipelineLayer, check_layout
from .samplers import (
    DistributedBucketSampler,
    DistributedLengthGroupedSampler,
    EpochSampler,
    LengthGroupedSampler,
)
from .schedulers import named_scheduler
from .shards import empty_parameters
from .storage import replacing
from .window import Ratio

if TYPE_CHECKING:
    from .fsdp import FSDPTrainer

__all__ = [
    "CPUTrainer",
    "Callback",
    "DDPTrainer",
    "DeepSpeedTrainer",
    "DistributedBucketSampler",
    "DistributedLengthGroupedSampler",
    "EarlyStopping",
    "EpochSampler",
    "FSDPTrainer",
    "Interrupted",
    "LengthGroupedSampler",
    "MovingAverage",
    "PipelineLayer",
    "Ratio",
    "TrainConfig",
    "Trainer",
    "TrainerError",
    "already_collated",
    "check_layout",
    "empty_parameters",
    "named_scheduler",
    "notify",
    "replacing",
    "require_at_least",
    "require_extra",
]


def __getattr__(name: str) -> Any:
    if name == "FSDPTrainer":  # torch's FSDP is slow to import, so other runs do without it
        return import_module(".fsdp", __name__).FSDPTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
