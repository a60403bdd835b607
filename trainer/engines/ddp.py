"""Data parallelism: every rank holds the whole model, and their gradients are added up."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..model.shards import StepModule, sparse_parameters
from ..torch_internals import check_ddp_has_finished, remove_ddp_hooks
from .base import Engine, Reducer


class BucketReducer(Reducer):
    """torch's DistributedDataParallel, which sends each bucket while the backward pass goes on."""

    def prepare(self, model: nn.Module) -> None:
        self._sparse_names = sparse_parameters(model)

    def attach(self, engine: Engine, blocks: list[nn.Module]) -> None:
        self._usage = engine.usage
        self._dense = {name: shard.parameter for name, shard in engine.shards.items()}
        self._sparse = [self._dense.pop(name) for name in self._sparse_names]
        self._ddp: DistributedDataParallel | None = None
        self._wrapped: dict[str, nn.Parameter] = {}
        self._can_overlap: bool | None = None
        """With reentrant checkpoints, only the first step shows whether that is possible."""
        self._is_sending = False

        # Wrapping holds the buckets twice for a moment, so it is best done before the optimizer has
        # state. But its empty passes would call a user's hooks, which only a step holds back.
        is_trained = any(parameter.requires_grad for parameter in self._dense.values())
        has_hooks = self.world.any(engine.gradient_hooks.came_with_model)
        if self.world.size > 1 and is_trained and not has_hooks:
            self._wrap_trainable()

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        if self.world.size == 1:
            super().backward(loss, is_last)
            return
        ddp = self._wrap_trainable()
        self._usage.begin_micro_batch()
        if is_last and self._can_overlap is None and not _has_reentrant_checkpoint(loss):
            self._can_overlap = True
        self._is_sending = is_last and bool(self._can_overlap)
        if self._is_sending:
            ddp(lambda: loss)  # A forward pass tells DDP to reduce in the next backward pass.
        try:
            super().backward(loss, is_last)
        except RuntimeError as error:
            if "marked as ready twice" in str(error) or "only once" in str(error):
                raise self._usage.repeated_gradient("DDP", "A weight") from None
            raise
        # DDP takes one gradient for each parameter, and nested backward passes may bring more.
        if any(count > 1 for count in self._usage.arrivals.values()):
            self._can_overlap = False

    def finish(self) -> None:
        if self._ddp is None:
            return
        sent = self._usage.arrivals.keys() if self._is_sending else set()
        if unsent := [parameter for name, parameter in self._wrapped.items() if name not in sent]:
            self._send(unsent, begins_pass=not self._is_sending)
        check_ddp_has_finished(self._ddp)
        if self._can_overlap is None:
            self._can_overlap = True

        # DDP has reduced zeros for a parameter that no rank used, and those must not be applied.
        used = self.world.any_on_device([name in self._usage.used for name in self._wrapped])
        for parameter, is_used in zip(self._wrapped.values(), used, strict=True):
            if not is_used:
                parameter.grad = None
        for parameter in self._sparse:
            self._average_sparse(parameter)

    def _wrap_trainable(self) -> DistributedDataParallel:
        """DDP reduces a fixed set of parameters, so freezing or unfreezing calls for a new one."""
        trained = {name: p for name, p in self._dense.items() if p.requires_grad}
        if self._ddp is not None:
            if trained.keys() == self._wrapped.keys() and self._is_still_hooked():
                return self._ddp
            remove_ddp_hooks(self._ddp)
            if trained.keys() != self._wrapped.keys():
                self._can_overlap = None  # An unfrozen block may be checkpointed twice.
        self._wrapped = trained
        self._memory = [parameter.data for parameter in trained.values()]

        root = StepModule(nn.ParameterList(trained.values()))
        gradients = [parameter.grad for parameter in trained.values()]  # DDP overwrites them.
        root.zero_grad()
        self._ddp = DistributedDataParallel(
            root, init_sync=False, gradient_as_bucket_view=True, **_without_buffer_sync()
        )
        # DDP lays out its buckets anew in its second pass, and the layout decides the rounding.
        # Spending two passes here makes a resumed run's first step like any other.
        for _ in range(2):
            self._send([*reversed(trained.values())], begins_pass=True)
        for (name, parameter), gradient in zip(trained.items(), gradients, strict=True):
            parameter.grad = gradient
            self._usage.watch(name, parameter)
        return self._ddp

    def _is_still_hooked(self) -> bool:
        """DDP's hooks are on the gradients' accumulators, and `set_` gives a weight a new one."""
        pairs = zip(self._wrapped.values(), self._memory, strict=True)
        if all(parameter.data_ptr() == memory.data_ptr() for parameter, memory in pairs):
            return True
        self._memory = [parameter.data for parameter in self._wrapped.values()]
        return all(self._usage.is_current(name, p) for name, p in self._wrapped.items())

    def _send(self, parameters: list[nn.Parameter], begins_pass: bool) -> None:
        """Tell DDP that these have all their gradient. It finishes with the last of them."""
        assert self._ddp is not None
        with torch.enable_grad():
            nothing = _NoGradient.apply(*parameters)
            if begins_pass:
                self._ddp(lambda: nothing)
            nothing.backward()

    def _average_sparse(self, parameter: nn.Parameter) -> None:
        own = None if parameter.grad is None else parameter.grad.cpu()
        parts = [part for part in self.world.all_gather(own) if part is not None]
        if parts:
            parameter.grad = sum(parts[1:], parts[0]).to(parameter.device) / self.world.size


class DDPEngine(Engine):
    usual_reducer = BucketReducer


def _without_buffer_sync() -> dict[str, Any]:
    """The loop shares the buffers itself. torch 2.13 has renamed this argument."""
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        return {"forward_sync_buffers": False}
    return {"broadcast_buffers": False}


def _has_reentrant_checkpoint(loss: torch.Tensor) -> bool:
    seen, unvisited = set(), [loss.grad_fn]
    while unvisited:
        node = unvisited.pop()
        if node is not None and node not in seen:
            seen.add(node)
            unvisited += [following for following, _ in node.next_functions]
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
