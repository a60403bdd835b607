"""One process on the CPU."""

import torch
from torch import nn

from ..distributed.signals import end_with_launcher
from ..distributed.world import World, launched_ranks
from ..errors import TrainerError
from ..model.shards import Shard, replicate
from .base import Engine


class CPUEngine(Engine):
    def join(self) -> World:
        if launched_ranks() > 1:
            raise TrainerError(
                f"The cpu backend is one process, but it was launched on {launched_ranks()} ranks, "
                "which would each train alone. Use ddp_train.py, which also runs on CPUs."
            )
        end_with_launcher()
        return World(torch.device("cpu"))

    def place_model(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        return replicate(model, self.config, self.world)
