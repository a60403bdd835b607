"""What makes a sound program's loss depend on the split: dropout, BatchNorm and rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_DROPOUT_FUNCTIONS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "bmm", "addmm", "einsum"}
_PRODUCTS |= {"conv1d", "conv2d", "conv3d"}
_LEAST_JITTER = 1e-5
"""A product of long vectors in fp32 is off by far more than the last bit of its result."""


def zero_dropout_rates(model: nn.Module) -> None:
    """A fused kernel, such as an LSTM's, takes its module's rate and calls no dropout function."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and _is_dropout_rate(module, name):
                setattr(module, name, 0.0)


def _is_dropout_rate(module: nn.Module, attribute: str) -> bool:
    if attribute == "p":
        return "Dropout" in type(module).__name__
    return "dropout" in attribute


class SkipDropoutCalls(TorchFunctionMode):
    """For calls with a rate of their own, such as `F.dropout(x, 0.1)`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _DROPOUT_FUNCTIONS:
            return args[0]
        kwargs = kwargs or {}
        if "dropout_p" in kwargs:  # This is how scaled_dot_product_attention takes its rate.
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


class VaryNoise(SkipDropoutCalls):
    """Lets all remaining noise follow the global seed, so that it does not repeat under another.

    Rounding would repeat, so each product gets a random error of about that size.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "generator"}
        result = super().__torch_function__(func, types, args, kwargs)
        is_product = getattr(func, "__name__", "") in _PRODUCTS
        if is_product and type(result) is torch.Tensor and result.is_floating_point():
            size = max(_LEAST_JITTER, torch.finfo(result.dtype).eps)
            return result + result.detach() * torch.randn_like(result) * size
        return result
