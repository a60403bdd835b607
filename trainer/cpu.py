"""One process on the CPU."""

import torch
from torch import nn

from .base import Trainer
from .errors import TrainerError
from .shards import Shard, replicate
from .world import World, launched_ranks


class CPUTrainer(Trainer):
    backend = "cpu"

    def _join(self) -> World:
        if launched_ranks() > 1:
            raise TrainerError(
                f"The cpu backend is one process, but it was launched on {launched_ranks()} ranks, "
                "which would each train alone. Use ddp_train.py, which also runs on CPUs."
            )
        return World(torch.device("cpu"))

    def _wrap(self, blocks: list[nn.Module]) -> dict[str, Shard]:
        return replicate(self.model, self.optimizer, self.config, self.world)
