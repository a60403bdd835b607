"""The backends by name, and the one that a trainer takes if its class names none."""

import inspect
import os

from .distributed.devices import pick_device
from .engines.base import Engine
from .errors import TrainerError


def engine_class_of(backend: str) -> type[Engine]:
    """Each is imported only when it is used, as DeepSpeed or torch_xla may not be installed."""
    if backend == "cpu":
        from .engines.single import SingleProcessEngine

        return SingleProcessEngine
    if backend == "ddp":
        from .engines.ddp import DDPEngine

        return DDPEngine
    if backend == "fsdp":
        from .engines.fsdp import FSDPEngine

        return FSDPEngine
    if backend == "deepspeed":
        from .engines.deepspeed.engine import DeepSpeedEngine

        return DeepSpeedEngine
    if backend == "xla":
        from .engines.xla.engine import XLAEngine

        return XLAEngine
    raise TrainerError(f"There is no backend {backend}. Use cpu, ddp, fsdp, deepspeed or xla.")


class BackendOfTheLaunch:
    """`Trainer.backend`, unless a subclass sets a name in its place."""

    def __get__(self, trainer: object, owner: type) -> str:
        if named := os.environ.get("SAMESTEP_BACKEND"):
            return named
        has_launcher = "WORLD_SIZE" in os.environ
        return "ddp" if has_launcher or pick_device().type != "cpu" else "cpu"


def backend_named_by(trainer_class: type) -> str | None:
    named = inspect.getattr_static(trainer_class, "backend", None)
    return named if isinstance(named, str) else None
