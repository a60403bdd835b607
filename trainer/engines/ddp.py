"""Data parallelism: every rank holds the whole model, and their gradients are added up."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn.parallel import DistributedDataParallel

from ..distributed.world import World, join
from ..model.shards import Shard, StepModule, replicate, sparse_parameters
from .base import Engine, Status
from .usage import GradientUsage


class DDPEngine(Engine):
    ONE_MESSAGE_ELEMENTS = 2**20
    """Up to this size, on a CPU, a model has no backward pass worth sending gradients behind."""

    def join(self) -> World:
        return join(self.config.timeout)

    def place_model(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        has_hooks = self.gradient_hooks.came_with_model
        shards = replicate(model, self.config, self.world)
        sparse = sparse_parameters(model)
        self._sparse = [shards[name].parameter for name in sparse]
        dense = {name: shard.parameter for name, shard in shards.items() if name not in sparse}
        is_small = sum(p.numel() for p in dense.values()) <= self.ONE_MESSAGE_ELEMENTS
        self._reducer: _InOneMessage | _InBuckets
        has_one_type = len({parameter.dtype for parameter in dense.values()}) == 1
        if is_small and has_one_type and self.world.device.type == "cpu":  # a GPU would wait for it
            self._reducer, self.sums_gradients = _InOneMessage(list(dense.values())), True
            self.can_queue_update &= self.world.size == 1  # that takes a second message
        else:
            self._reducer = _InBuckets(dense, self.world, lambda: self.is_padding)
            # Wrapping holds the buckets twice for a moment: best before any optimizer state.
            # But its empty passes would call a user's hooks, which only a step holds back.
            is_trained = any(parameter.requires_grad for parameter in dense.values())
            if self.world.size > 1 and is_trained and not any(self.world.max([has_hooks])):
                self._reducer.wrap_trainable()
        return shards

    def backward_micro_batch(self, compute_loss: Callable[[], torch.Tensor], is_last: bool) -> None:
        if self.world.size == 1:
            super().backward_micro_batch(compute_loss, is_last)
        else:
            self._reducer.backward(compute_loss(), is_last, self.is_padding)

    def reduce_gradients(self, own: Status) -> Status:
        if self.world.size == 1:
            return own
        status = self._reducer.finish(own)
        for parameter in self._sparse:
            gradients = self.world.all_gather(
                None if parameter.grad is None else parameter.grad.cpu()
            )
            if parts := [part for part in gradients if part is not None]:
                total = sum(parts[1:], parts[0]).to(parameter.device)
                parameter.grad = total if self.sums_gradients else total / self.world.size
        return status

    def clear_gradients(self) -> None:
        super().clear_gradients()
        if isinstance(self._reducer, _InBuckets):
            self._reducer.usage.used.clear()


class _InOneMessage:
    """The gradients and the status in one sum. A second message would add a quarter to a step."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters

    def backward(self, loss: torch.Tensor, is_last: bool, is_padding: bool) -> None:
        unused = [p for p in self.parameters if p.grad is None] if is_padding else []
        if loss.requires_grad:
            loss.backward()
        for parameter in unused:
            parameter.grad = None

    def finish(self, own: Status) -> Status:
        trained = [p for p in self.parameters if p.requires_grad and p.numel()]
        gradients = [parameter.grad for parameter in trained]
        flags = self.parameters[0].new_tensor([*own, *(g is not None for g in gradients)])
        parts = [
            torch.zeros_like(p) if g is None else g for p, g in zip(trained, gradients, strict=True)
        ]
        message = _flatten_dense_tensors([*parts, flags])
        dist.all_reduce(message)
        *totals, flags = _unflatten_dense_tensors(message, [*parts, flags])
        is_set = [count != 0 for count in flags.tolist()]
        for parameter, total, is_used in zip(trained, totals, is_set[len(own) :], strict=True):
            parameter.grad = total if is_used else None
        return Status(*is_set[: len(own)])


class _InBuckets:
    """torch's DistributedDataParallel, which sends each bucket while the backward pass goes on."""

    def __init__(
        self, parameters: dict[str, nn.Parameter], world: World, is_padding: Callable[[], bool]
    ) -> None:
        self.parameters, self.world = parameters, world
        self.usage = GradientUsage(is_padding)
        self._reduced: dict[str, nn.Parameter] = {}
        self._ddp: Any = None
        self._overlaps: bool | None = None
        """Whether that is possible. With reentrant checkpoints, the first step finds out."""

    def backward(self, loss: torch.Tensor, is_last: bool, is_padding: bool) -> None:
        self.wrap_trainable()
        self.usage.begin_pass()
        if is_last and self._overlaps is None and not _has_reentrant_checkpoint(loss):
            self._overlaps = True
        self._is_reducing = is_last and bool(self._overlaps)
        if self._is_reducing:
            self._ddp(lambda: loss)
        try:
            if loss.requires_grad:
                loss.backward()
        except RuntimeError as error:
            if "marked as ready twice" not in str(error) and "only once" not in str(error):
                raise
            raise self.usage.repeated_gradient("DDP", "A weight") from None
        # DDP takes one gradient for each parameter, and nested backward passes may bring more.
        if any(count > 1 for count in self.usage.arrivals.values()):
            self._overlaps = False

    def finish(self, own: Status) -> Status:
        arrived = self.usage.arrivals if self._is_reducing else ()
        if waiting := [p for name, p in self._reduced.items() if name not in arrived]:
            self._mark_ready(waiting, begin=not self._is_reducing)
        self._ddp._check_reducer_finalized()
        flags = self.world.max([*own, *(name in self.usage.used for name in self._reduced)])
        for parameter, is_used in zip(self._reduced.values(), flags[len(own) :], strict=True):
            if not is_used:
                parameter.grad = None
        self._overlaps = self._overlaps is not False
        return Status(*map(bool, flags[: len(own)]))

    def wrap_trainable(self) -> None:
        """DDP reduces a fixed set of parameters, so freezing or unfreezing calls for a new one."""
        trained = {name: p for name, p in self.parameters.items() if p.requires_grad}
        if self._ddp and trained.keys() == self._reduced.keys() and self._is_still_hooked():
            return
        if self._ddp:
            self._ddp._remove_autograd_hooks()
        self._reduced, self._memory = trained, [parameter.data for parameter in trained.values()]
        root = StepModule(nn.ParameterList(trained.values()))
        gradients = [parameter.grad for parameter in trained.values()]  # DDP would overwrite them
        root.zero_grad()
        is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: Any = {"forward_sync_buffers" if is_new else "broadcast_buffers": False}
        self._ddp = DistributedDataParallel(
            root, init_sync=False, gradient_as_bucket_view=True, **options
        )
        # DDP lays out its buckets anew in its second pass, and the layout decides the rounding.
        # Spending two passes here makes a resumed run's first step like any other.
        for _ in range(2):
            self._mark_ready([*reversed(trained.values())], begin=True)
        for (name, parameter), gradient in zip(trained.items(), gradients, strict=True):
            parameter.grad = gradient
            self.usage.watch(name, parameter)

    def _is_still_hooked(self) -> bool:
        """DDP's hooks are on the gradients' accumulators, and `set_` gives a weight a new one."""
        parameters = self._reduced.values()
        if all(p.data_ptr() == m.data_ptr() for p, m in zip(parameters, self._memory, strict=True)):
            return True
        self._memory = [parameter.data for parameter in parameters]
        return all(self.usage.is_current(name, p) for name, p in self._reduced.items())

    def _mark_ready(self, parameters: list[nn.Parameter], begin: bool) -> None:
        """Tell DDP that these have all their gradient. It finishes with the last of them."""
        with torch.enable_grad():
            nothing = _NoGradient.apply(*parameters)
            (self._ddp(lambda: nothing) if begin else nothing).backward()


def _has_reentrant_checkpoint(loss: torch.Tensor) -> bool:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return any("Checkpoint" in node.name() for node in seen)


class _NoGradient(torch.autograd.Function):
    """A backward pass through this reaches each parameter, and adds nothing to its gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.count = len(parameters)
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count
