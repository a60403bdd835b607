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


class _Wrapper(partial):
    plain: Callable[..., Any]

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        # A deep copy of a bound method is bound to the copy of its module.
        return copy.deepcopy(self.plain, memo)


def wrapper_of(plain: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """`replacement`, in whose place a copy of the model gets `plain` again."""
    wrapper = _Wrapper(replacement)
    wrapper.plain = plain
    return wrapper


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """This adds no wrapping module, so the parameters keep their names."""
    module.forward = wrapper_of(module.forward, forward)


def do_nothing(*_: Any) -> None:
    pass
