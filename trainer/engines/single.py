"""One process on the CPU. It needs nothing beyond the engine's defaults."""

import torch

from ..config import TrainConfig
from ..distributed.devices import CPU
from ..distributed.groups import launched_ranks
from ..errors import TrainerError
from ..model.layout import Splitting
from .base import Engine


class SingleProcessEngine(Engine):
    is_single_process = True

    @classmethod
    def pick_device(cls) -> torch.device:
        return CPU

    @classmethod
    def check_settings(cls, config: TrainConfig, splitting: Splitting) -> None:
        if launched_ranks() > 1:
            raise TrainerError(
                f"The cpu backend is one process, but it was launched on {launched_ranks()} ranks, "
                "which would each train alone. Use ddp_train.py, which also runs on CPUs."
            )
