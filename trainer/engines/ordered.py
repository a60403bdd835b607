"""The reducer of --deterministic, which gives the same bits on any number of ranks.

A sum of floats depends on its order. So the micro-batches' gradients are added in the order of
their indices, whichever rank made them, and the gradient's norm is added up in integers.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..data.batching import WHOLE_BATCH, assign_to_rank
from ..distributed.world import World
from ..errors import NotDeterministic, TrainerError
from ..model.attached import Hook
from ..model.shards import Shard, sparse_parameters
from ..torch_internals import flatten_tensors, tree_flatten, tree_unflatten, unflatten_tensors
from .base import Engine, Reducer

_SMALL = 2**14
"""Tensors of fewer elements are joined, since an operation on each would cost more than a copy."""
_CHUNK = 2**20
"""Elements that are squared at a time, which bounds the memory for their float64 copies."""
_DIGIT = 31
"""Bits. The sum of squares is held in three digits, so that no int64 overflows."""


def cannot_be_deterministic(what: str, reason: str) -> TrainerError:
    return NotDeterministic(f"--deterministic cannot keep its promise with {what}: {reason}.")


class OrderedReducer(Reducer):
    """Each rank adds up one slice of the gradients, and the ranks then exchange their slices."""

    is_ordered = True
    leaves_sums = True

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.whole_batch_share = 1.0  # Only rank 0's gradient of such a loss is added.
        self._totals: dict[torch.dtype, torch.Tensor] = {}
        self._used: set[nn.Parameter] = set()

    def prepare(self, model: nn.Module) -> None:
        for name in sparse_parameters(model):
            raise cannot_be_deterministic(name, "its gradients are sparse. Drop sparse=True")
        # A convolution picks its kernel by its weight's strides, so all get those that FSDP gives.
        for weight in model.parameters():
            weight.data = weight.data.reshape(-1).view(weight.shape)

    def attach(self, engine: Engine, blocks: list[nn.Module]) -> None:
        self._engine = engine
        self._whole = [shard.parameter for shard in engine.shards.values() if not shard.is_piece]
        self._groups: dict[torch.dtype, list[nn.Parameter]] | None = None
        if not engine.shards_model:
            for block in blocks:
                hook = Hook(_join_input_gradients)
                block.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        super().backward(loss, is_last)
        for dtype, group in self._trained_by_type().items():
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in group]
            elements = sum(map(torch.numel, group))
            if dtype not in self._totals:
                self._totals[dtype] = group[0].new_zeros(math.ceil(elements / self.world.size))
            total = self._totals[dtype]
            padding = total.new_zeros(len(total) * self.world.size - elements)
            self.add_in_order(_as_real(total), _as_real(flatten_tensors([*gradients, padding])))
            for parameter in group:
                if parameter.grad is not None and self._counts_here():
                    self._used.add(parameter)
                parameter.grad = None

    def finish(self) -> None:
        for dtype, group in self._trained_by_type().items():
            whole = own = self._totals[dtype]
            if self.world.size > 1:
                whole = own.new_empty(self.world.size, len(own))
                dist.all_gather(list(map(_as_real, whole)), _as_real(own))
            gradients = unflatten_tensors(whole.view(-1), group)
            used = self.world.any_on_device([parameter in self._used for parameter in group])
            for parameter, gradient, is_used in zip(group, gradients, used, strict=True):
                parameter.grad = gradient if is_used else None
        self._groups, self._totals, self._used = None, {}, set()

    def add_in_order(self, total: torch.Tensor, gradient: torch.Tensor) -> None:
        """Add this rank's slice of each rank's flat `gradient` to `total`."""
        assert self._engine.micro_batch is not None
        ranks = self.world.size
        if not self._counts_here():
            gradient.zero_()
        slices = gradient
        if ranks > 1:
            slices = torch.empty_like(gradient)
            dist.all_to_all_single(slices, gradient)

        # Each rank has just run its last one of the micro-batches up to this rank's.
        count = max(0, self._engine.micro_batch.index) + 1
        for rank in sorted(range(ranks), key=lambda rank: assign_to_rank(count, rank, ranks)[-1]):
            total += slices.view(ranks, -1)[rank]

    def _counts_here(self) -> bool:
        micro = self._engine.micro_batch
        assert micro is not None
        return micro.weight > 0 and (micro.index != WHOLE_BATCH or self.world.is_main)

    def _trained_by_type(self) -> dict[torch.dtype, list[nn.Parameter]]:
        """As they were in the pass's first micro-batch."""
        if self._groups is None:
            self._groups = {}
            for parameter in self._whole:
                if parameter.requires_grad and parameter.numel():
                    self._groups.setdefault(parameter.dtype, []).append(parameter)
        return self._groups


class OrderedReduceScatter:
    """One FSDP unit's, in the form that FSDP asks for. Its output is the sum of all rounds."""

    def __init__(self, reducer: OrderedReducer, parameters: list[nn.Parameter]) -> None:
        self.reducer, self.parameters = reducer, parameters
        self.total: torch.Tensor | None = None

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        if self.total is None:
            output_tensor.zero_()
        else:
            output_tensor.copy_(self.total)
        self.total = output_tensor
        self.reducer.add_in_order(self.total, input_tensor)
        # FSDP adds the output to a gradient that is there, which would count earlier rounds twice.
        for parameter in self.parameters:
            parameter.grad = None


def exact_global_norm(
    shards: list[Shard], world: World, losses: list[torch.Tensor]
) -> torch.Tensor:
    """In place of update.py's `global_norm`. The result does not depend on the sharding."""
    own = []
    for shard in shards:
        assert shard.master.grad is not None
        flat = _as_real(shard.master.grad)
        # The ranks share out the work on a gradient that all of them hold.
        own.append(flat if shard.is_piece else flat.tensor_split(world.size)[world.rank])
    is_valid = torch.ones((), dtype=torch.bool, device=world.device)
    for loss in losses:
        is_valid &= loss.isfinite().to(world.device)
    return exact_norm(own, world, is_valid)


def exact_norm(pieces: list[torch.Tensor], world: World, is_valid: torch.Tensor) -> torch.Tensor:
    """Of all ranks' flat tensors. Each square is cut off 62 bits below the largest one."""
    chunks = [chunk for piece in pieces if len(piece) >= _SMALL for chunk in piece.split(_CHUNK)]
    if small := [piece for piece in pieces if 0 < len(piece) < _SMALL]:
        chunks += torch.cat(small).split(_CHUNK)

    zero = torch.zeros((), dtype=torch.float64, device=world.device)
    largest = torch.stack([zero, *(chunk.abs().max() for chunk in chunks)]).max()
    largest = torch.where(is_valid & largest.isfinite(), largest, math.inf)
    if world.size > 1:
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    mantissa, _ = torch.frexp(largest)
    scale = torch.where(largest > 0, mantissa / largest * 2.0**_DIGIT, 1.0)  # A power of two.

    digits = torch.zeros(3, dtype=torch.int64, device=world.device)
    for chunk in chunks:
        squares = chunk.to(torch.float64, copy=True).mul_(scale).square_().long()
        low = (squares & (2**_DIGIT - 1)).sum()
        high = squares.bitwise_right_shift_(_DIGIT).sum() + (low >> _DIGIT)
        digits += torch.stack([high >> _DIGIT, high % 2**_DIGIT, low % 2**_DIGIT])
    if world.size > 1:
        dist.all_reduce(digits)
    return torch.where(largest.isfinite(), _as_float(digits).sqrt() / scale, math.nan)


def _as_float(digits: torch.Tensor) -> torch.Tensor:
    """The sum of two exact floats, which is rounded only once however the digits came about."""
    high, middle, low = digits
    middle = middle + (low >> _DIGIT)
    spare = 53 - _DIGIT
    upper = (high << (_DIGIT - spare)) + (middle >> spare)
    lower = ((middle % 2**spare) << _DIGIT) + low % 2**_DIGIT
    return upper.double() * 2.0**53 + lower.double()


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def _join_input_gradients(block: nn.Module, args: Any, kwargs: Any) -> Any:
    """FSDP adds up a block's gradients for an input before those of its other uses. So must all."""
    arguments = (args, tuple(kwargs.values()))
    leaves, layout = tree_flatten(arguments, is_leaf=lambda value: type(value) is not tuple)
    places = [place for place, x in enumerate(leaves) if torch.is_tensor(x) and x.requires_grad]
    if not (places and torch.is_grad_enabled()):
        return None
    joined = _Identity.apply(*(leaves[place] for place in places))
    for place, tensor in zip(places, joined, strict=True):
        leaves[place] = tensor
    args, values = tree_unflatten(leaves, layout)
    return args, dict(zip(kwargs, values, strict=True))


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return gradients
