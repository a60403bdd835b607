"""Notice a flag that the user set, and that an overridden method never looked at."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .errors import notify
from .flags import field_default

_READ_BY = {
    "build_sampler": ("sampler", "global_batch_tokens"),
    "build_optimizer": ("optimizer", "optimizer_args", "learning_rate", "weight_decay"),
    "build_scheduler": ("scheduler", "scheduler_args", "warmup", "min_learning_rate"),
}


@contextmanager
def watching_flags(config: Any, method: str, only: tuple[str, ...] | None = None) -> Iterator[None]:
    config_class, read = type(config), set()

    def note(self: Any, name: str) -> Any:
        read.add(name)
        return object.__getattribute__(self, name)

    config.__class__ = type(config_class.__name__, (config_class,), {"__getattribute__": note})
    try:
        yield
    finally:
        config.__class__ = config_class
    for name in only or _READ_BY[method]:
        default = field_default(config.__dataclass_fields__[name])
        if name not in read and getattr(config, name) != default:
            notify(f"Warning: --{name} is set, but {method} does not use it.")
