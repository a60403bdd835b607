"""What the library attaches to a user's modules. A deep copy of the model gets none of it."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


class Hook(partial):
    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        return do_nothing

    def __reduce__(self) -> Any:
        return partial, (do_nothing,)


class _Forward(partial):
    plain: Callable[..., Any]

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self.plain, memo)  # a bound method, which is bound anew to the copy


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """This adds no wrapping module, so the parameters keep their names."""
    replacement = _Forward(forward)
    replacement.plain = (
        module.forward.plain if isinstance(module.forward, _Forward) else module.forward
    )
    module.forward = replacement


def do_nothing(*_: Any) -> None:
    pass
