"""samestep: one PyTorch training loop that takes the same step on every backend."""

from .callbacks import Callback
from .callbacks.early_stopping import EarlyStopping
from .callbacks.histograms import Histograms
from .callbacks.moving_average import MovingAverage
from .config import TrainConfig, require_at_least, setting
from .data.batching import already_collated
from .data.samplers import (
    DistributedBucketSampler,
    DistributedLengthGroupedSampler,
    EpochSampler,
    LengthGroupedSampler,
)
from .data.sharded.formats import open_shard, read_shard
from .data.sharded.stream import ShardedStream
from .distributed.sequence_split import SequenceSplit
from .errors import Interrupted, TrainerError, require_extra
from .messages import notice, notify, warn
from .metrics.loggers import Logger
from .metrics.window import Ratio
from .model.compiling import compiled
from .model.layout import PipelineLayer, check_layout
from .model.shards import empty_parameters
from .optim.schedulers import named_scheduler
from .step import Step
from .store.atomic import replacing
from .store.downloads import local_copy
from .trainer import Trainer
from .trainers import CPUTrainer, DDPTrainer, DeepSpeedTrainer, FSDPTrainer, XLATrainer
from .version import __version__ as __version__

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
    "Histograms",
    "Interrupted",
    "LengthGroupedSampler",
    "Logger",
    "MovingAverage",
    "PipelineLayer",
    "Ratio",
    "SequenceSplit",
    "ShardedStream",
    "Step",
    "TrainConfig",
    "Trainer",
    "TrainerError",
    "XLATrainer",
    "already_collated",
    "check_layout",
    "compiled",
    "empty_parameters",
    "local_copy",
    "named_scheduler",
    "notice",
    "notify",
    "open_shard",
    "read_shard",
    "replacing",
    "require_at_least",
    "require_extra",
    "setting",
    "warn",
]
