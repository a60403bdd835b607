"""A trainer for each backend. Each names its engine, which is imported only when it is used."""

from .engines.base import Engine
from .trainer import Trainer


class CPUTrainer(Trainer):
    """One process on the CPU."""

    backend = "cpu"

    def engine_class(self) -> type[Engine]:
        from .engines.single import SingleProcessEngine

        return SingleProcessEngine


class DDPTrainer(Trainer):
    """Every rank holds the whole model. Without a launcher, this is the trainer for one GPU."""

    backend = "ddp"

    def engine_class(self) -> type[Engine]:
        from .engines.ddp import DDPEngine

        return DDPEngine


class FSDPTrainer(Trainer):
    """Parameters, gradients and optimizer state are sharded block by block."""

    backend = "fsdp"

    def engine_class(self) -> type[Engine]:
        from .engines.fsdp import FSDPEngine

        return FSDPEngine


class DeepSpeedTrainer(Trainer):
    """ZeRO stages 0 to 3, offload, and pipelines."""

    backend = "deepspeed"

    def engine_class(self) -> type[Engine]:
        from .engines.deepspeed.engine import DeepSpeedEngine

        return DeepSpeedEngine
