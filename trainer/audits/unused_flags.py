"""Notice a flag that the user set, and that an overridden method never looked at."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..config import field_default
from ..messages import warn

_READ_BY = {
    "build_sampler": ("sampler", "global_batch_tokens", "drop_last"),
    "build_optimizer": ("optimizer", "optimizer_args", "learning_rate", "weight_decay"),
    "build_scheduler": ("scheduler", "scheduler_args", "warmup", "min_learning_rate"),
}


@contextmanager
def watching_flags(config: Any, method: str, only: tuple[str, ...] | None = None) -> Iterator[Any]:
    """Gives a twin of the config, which shares its values and notes which of them are read."""
    read = set()

    class Watched(type(config)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

        def __reduce_ex__(self, protocol: Any) -> Any:  # a dataset may keep it, and be pickled
            return copy.copy, (copy.copy(config),)

    twin = object.__new__(Watched)
    object.__setattr__(twin, "__dict__", vars(config))
    yield twin
    for name in _READ_BY[method] if only is None else only:
        default = field_default(config.__dataclass_fields__[name])
        if name not in read and "__reduce_ex__" not in read and getattr(config, name) != default:
            warn(f"--{name} is set, but {method} does not use it.")
