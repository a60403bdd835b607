"""DistributedDataParallel: every rank holds the whole model."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..model.shards import Shard, StepModule, replicate, sparse_parameters
from ..world import World, join
from .engine import Engine, Status
from .usage import GradientUsage


class DDPEngine(Engine):
    def join(self) -> World:
        return join(self.config.timeout)

    def place_model(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        shards = replicate(model, self.config, self.world)
        self._sparse = sparse_parameters(model)
        self._dense = {name: s.parameter for name, s in shards.items() if name not in self._sparse}
        self._usage = GradientUsage(lambda: self.is_padding)
        self._reduced: dict[str, nn.Parameter] = {}
        self._ddp: Any = None
        self._overlaps: bool | None = None
        """Whether gradients are sent during the backward pass. The first step finds out."""
        return shards

    def backward_micro_batch(self, compute_loss: Callable[[], torch.Tensor], is_last: bool) -> None:
        if self.world.size == 1:
            super().backward_micro_batch(compute_loss, is_last)
            return
        loss = compute_loss()
        self._wrap_trainable()
        self._usage.arrivals.clear()
        self._is_reducing = is_last and bool(self._overlaps)
        if self._is_reducing:
            loss = self._ddp(lambda: loss)
        try:
            if loss.requires_grad:
                loss.backward()
        except RuntimeError as error:
            if "marked as ready twice" not in str(error) and "only once" not in str(error):
                raise
            raise self._usage.repeated_gradient("DDP", "A weight") from None
        # DDP takes one gradient for each parameter, and nested backward passes may bring more.
        if any(count > 1 for count in self._usage.arrivals.values()):
            self._overlaps = False

    def reduce_gradients(self, own: Status) -> Status:
        if self.world.size == 1:
            return own
        arrived = self._usage.arrivals if self._is_reducing else ()
        waiting = [parameter for name, parameter in self._reduced.items() if name not in arrived]
        flags = [*own, *(name in self._usage.used for name in self._reduced)]
        self._status_in_bucket.grad = self._status_in_bucket.new_tensor(flags)
        self._mark_ready([*waiting, self._status_in_bucket], begin=not self._is_reducing)
        self._ddp._check_reducer_finalized()
        flags = [share > 0 for share in self._status_in_bucket.grad.tolist()]
        for parameter, is_used in zip(self._reduced.values(), flags[len(own) :], strict=True):
            if not is_used:
                parameter.grad = None
        for name in self._sparse:
            self._average_sparse(self.shards[name].parameter)
        if self._overlaps is None:
            self._overlaps = True
        return Status(*flags[: len(own)])

    def clear_gradients(self) -> None:
        super().clear_gradients()
        self._usage.used.clear()

    def _wrap_trainable(self) -> None:
        """DDP reduces a fixed set of parameters, so freezing or unfreezing calls for a new one."""
        names = [name for name, parameter in self._dense.items() if parameter.requires_grad]
        if self._ddp and names == list(self._reduced) and self._is_still_hooked():
            return
        if self._ddp:
            self._ddp._remove_autograd_hooks()
        self._reduced = {name: self._dense[name] for name in names}
        parameters = list(self._reduced.values())
        # The status travels as one more gradient. For a small model, a message of its own would
        # add a tenth to the step.
        dtype = next((p.dtype for p in parameters if p.is_floating_point()), torch.float32)
        flags = torch.zeros(len(Status._fields) + len(names), dtype=dtype, device=self.world.device)
        root = StepModule(nn.ParameterList(parameters))
        gradients = [parameter.grad for parameter in parameters]  # DDP would overwrite them
        root.zero_grad()
        root.status = self._status_in_bucket = nn.Parameter(flags)
        is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: Any = {"forward_sync_buffers" if is_new else "broadcast_buffers": False}
        self._ddp = DistributedDataParallel(
            root, init_sync=False, gradient_as_bucket_view=True, **options
        )
        # DDP lays out its buckets anew in its second pass, and the layout decides the rounding.
        # Spending two passes here makes a resumed run's first step like any other.
        for _ in range(2):
            self._mark_ready([*reversed(parameters), self._status_in_bucket], begin=True)
        for (name, parameter), gradient in zip(self._reduced.items(), gradients, strict=True):
            parameter.grad = gradient
            self._usage.watch(name, parameter)
        self._memory = [parameter.data for parameter in parameters]

    def _is_still_hooked(self) -> bool:
        """DDP's hooks are on the gradients' accumulators, and `set_` gives a weight a new one."""
        parameters = self._reduced.values()
        if all(p.data_ptr() == m.data_ptr() for p, m in zip(parameters, self._memory, strict=True)):
            return True
        self._memory = [parameter.data for parameter in parameters]
        return all(self._usage.is_current(name, p) for name, p in self._reduced.items())

    def _mark_ready(self, parameters: list[nn.Parameter], begin: bool) -> None:
        """Tell DDP that these have all their gradient. It finishes with the last of them."""
        with torch.enable_grad():
            nothing = _NoGradient.apply(*parameters)
            (self._ddp(lambda: nothing) if begin else nothing).backward()

    def _average_sparse(self, parameter: nn.Parameter) -> None:
        own = None if parameter.grad is None else parameter.grad.cpu()
        if parts := [part for part in self.world.all_gather(own) if part is not None]:
            parameter.grad = (sum(parts[1:], parts[0]) / self.world.size).to(parameter.device)


class _NoGradient(torch.autograd.Function):
    """A backward pass through this reaches each parameter, and adds nothing to its gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.count = len(parameters)
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count
