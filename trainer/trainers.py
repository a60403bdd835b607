"""A trainer for each backend. It keeps that backend, whichever script launches it."""

from .trainer import Trainer


class CPUTrainer(Trainer):
    """One process on the CPU."""

    backend = "cpu"


class DDPTrainer(Trainer):
    """Every rank holds the whole model. Without a launcher, this is the trainer for one GPU."""

    backend = "ddp"


class FSDPTrainer(Trainer):
    """Parameters, gradients and optimizer state are sharded block by block."""

    backend = "fsdp"


class DeepSpeedTrainer(Trainer):
    """ZeRO stages 0 to 3, offload, and pipelines."""

    backend = "deepspeed"


class XLATrainer(Trainer):
    """One process shards the model and each batch over all of its XLA devices, such as TPUs."""

    backend = "xla"
