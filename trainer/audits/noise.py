"""What makes a sound program's loss depend on the split: dropout, BatchNorm and rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_DROPOUT_FUNCTIONS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "bmm", "addmm", "einsum"}
_PRODUCTS |= {"conv1d", "conv2d", "conv3d"}
_SUMS = {"sum", "mean"}
_ERROR_OF_TERM = 5e-7
_ERROR_OF_PRODUCT = 1e-5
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

    Rounding would repeat, so products, and the terms of sums, get random errors of about its size.
    """

    def __init__(self, skips_batch_norm: bool) -> None:
        """Eval mode is not enough for a layer without running statistics, or one that leaves it."""
        super().__init__()
        self._skips_batch_norm = skips_batch_norm
        self.coarsest_rounding = 0.0
        """The largest `eps` among the types of all results so far."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "generator"}
        if name == "batch_norm" and self._skips_batch_norm:
            return args[0].clone()
        # A sum without a gradient may be a count, which must stay whole.
        if name in _SUMS and args and args[0].requires_grad:
            args = (_with_errors(args[0], _ERROR_OF_TERM), *args[1:])
        result = super().__torch_function__(func, types, args, kwargs)
        if _is_plain_float(result):
            self.coarsest_rounding = max(self.coarsest_rounding, torch.finfo(result.dtype).eps)
        return _with_errors(result, _ERROR_OF_PRODUCT) if name in _PRODUCTS else result


def _is_plain_float(value: object) -> bool:
    return type(value) is torch.Tensor and value.is_floating_point()


def _with_errors(value: Any, least_size: float) -> Any:
    # A scalar may be a cross-entropy, whose graph must stay as it is.
    if not _is_plain_float(value) or value.ndim == 0 or value.layout != torch.strided:
        return value
    size = max(least_size, torch.finfo(value.dtype).eps)
    return value * (1 + size * torch.randn_like(value))
