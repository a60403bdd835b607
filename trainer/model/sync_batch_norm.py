"""BatchNorm with the statistics of all ranks' micro-batches. torch's own layer refuses a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..distributed.world import World
from ..messages import notice
from ..torch_internals import BatchNorm
from .attached import replace_forward


def has_batch_norm(model: nn.Module) -> bool:
    """Also in eval mode, from which a callback may bring it back."""
    return any(isinstance(module, BatchNorm) for module in model.modules())


def batch_norms_of(model: nn.Module) -> dict[str, nn.Module]:
    """Those that use the statistics of the batch."""
    return {k: m for k, m in model.named_modules() if isinstance(m, BatchNorm) and m.training}


class SyncBatchNorm(TorchFunctionMode):
    """Stands in for `F.batch_norm` inside the layers, so that a subclass keeps its own forward."""

    def __init__(
        self, world: World, is_shared: Callable[[], bool], is_padding: Callable[[], bool]
    ) -> None:
        """`is_shared`: whether every rank is running a micro-batch of the same global batch."""
        super().__init__()
        self.world, self.is_shared, self.is_padding = world, is_shared, is_padding
        self._group = world.device_group("batch norm")
        self._module: Any = None
        """The layer that is running."""

    def attach(self, model: nn.Module) -> None:
        for module in model.modules():
            if type(module) is nn.SyncBatchNorm:
                replace_forward(module, partial(BatchNorm.forward, module))
            if isinstance(module, BatchNorm) and self.world.size > 1:
                synced = partial(self._forward, module, module.forward)
                replace_forward(module, torch.compiler.disable(synced))

    def _forward(self, module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if not (module.training and self.is_shared()):
            return forward(*args, **kwargs)
        self._module = module
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        x: torch.Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        if not training:
            return F.batch_norm(x, running_mean, running_var, weight, bias, False, 0.0, eps)
        count, mean, variance = self._statistics(x)
        # A single sample has no variance. Only a rank that has one must read the device to know.
        if x.numel() == x.shape[1] and count <= 1:
            notice("BatchNorm got a single sample, so it used its running statistics.", once=True)
            has_none = running_mean is None
            if not has_none:
                self._module.num_batches_tracked.sub_(1)
            return F.batch_norm(x, running_mean, running_var, weight, bias, has_none, 0.0, eps)
        if running_mean is not None:
            running_mean.data.lerp_(mean.detach().to(running_mean), momentum)
            unbiased = variance.detach() * (count / (count - 1))
            running_var.data.lerp_(unbiased.to(running_var), momentum)
        shape = (-1, *[1] * (x.ndim - 2))
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        normalized = (x - mean.view(shape)) * scale.view(shape)
        return (normalized if bias is None else normalized + bias.view(shape)).to(x.dtype)

    def _statistics(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """In one message, which has a row for each rank."""
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        count = torch.full_like(mean, 0 if self.is_padding() else x.numel() // x.shape[1])
        rows = mean.new_zeros(self.world.size, 3, len(mean))
        rows[self.world.rank] = torch.stack([count, mean, variance])
        counts, means, variances = _SumOverRanks.apply(rows, self._group).unbind(1)
        total = counts.detach().sum(0)
        shares = counts.detach() / total.clamp(min=1)
        mean = (shares * means).sum(0)
        return total[0], mean, (shares * (variances + (means - mean).square())).sum(0)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None
