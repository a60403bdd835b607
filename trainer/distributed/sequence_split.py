"""Context parallelism: several ranks run the same sequences, and each takes a part of the tokens.

Every one of them ends with the same loss. Each exchange here has its exact transpose as its
backward pass, so the mean of the ranks' gradients is the gradient of that loss.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import TrainerError

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Of queries, keys and values. They and the result are (rows, heads, tokens, width)."""
_LONGEST_AUDITED = 2**15


class SequenceSplit:
    """All ranks of the group must make the same calls on it, with tensors of the same shapes."""

    flag = "--context_parallel"
    rule = (
        "Between split.own_part and split.join, tokens may depend on each other only inside "
        "split.attend, whose attention gets only some of the heads. Their positions must be those "
        "in the whole sequence."
    )

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        """Without a group, this rank takes all of the tokens."""
        self._group = group
        self.size, self.index = (1, 0) if group is None else (group.size(), group.rank())
        self._has_cut = self._has_joined = False
        self._show: Callable[[str, Tensor], None] | None = None
        # As a decorator, this would import the compiler along with the library.
        self._attend_uncompiled = torch.compiler.disable(self._attend)

    def __reduce__(self) -> Any:
        """A copy of the model is a plain one, which a single rank may call."""
        return SequenceSplit, (None,)

    def own_part(self, whole: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens. Zeros fill up a length that the ranks do not divide."""
        self._has_cut |= torch.is_grad_enabled()
        # A view would keep all of the tokens in memory.
        return self._filled_up(whole, dim).tensor_split(self.size, dim)[self.index].clone()

    def join(self, part: Tensor, length: int, dim: int = 1) -> Tensor:
        """The `length` tokens of the whole sequence, from every rank's part."""
        self._has_joined |= torch.is_grad_enabled()
        parts = self._exchange(part.expand(self.size, *part.shape))
        whole = torch.cat(parts.unbind(), dim).narrow(dim, 0, length)
        if self._show:
            self._show("the output of split.join", whole)
        return whole

    def attend(
        self, attention: Attention, query: Tensor, key: Tensor, value: Tensor, length: int
    ) -> Tensor:
        """Run `attention` on all `length` tokens, for some of the heads on each rank.

        It takes and returns this rank's tokens for all heads, as (rows, heads, tokens, width).
        """
        return self._attend_uncompiled(attention, query, key, value, length)

    # For the engine and the audit

    @property
    def was_used(self) -> bool:
        """In training, as an evaluation may go another way through the model."""
        return self._has_cut and self._has_joined

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Inside, each rank acts as the only one, and so takes all of the tokens."""
        before, self.size, self.index = (self.size, self.index), 1, 0
        try:
            yield
        finally:
            self.size, self.index = before

    @contextmanager
    def showing_outputs(self, show: Callable[[str, Tensor], None]) -> Iterator[None]:
        self._show = show
        try:
            yield
        finally:
            self._show = None

    def _attend(
        self, attention: Attention, query: Tensor, key: Tensor, value: Tensor, length: int
    ) -> Tensor:
        is_lifted = self.size == 1 and self._group is not None
        if is_lifted and length > _LONGEST_AUDITED:
            raise TrainerError(f"one rank would take too long for over {_LONGEST_AUDITED:,} tokens")
        if query.shape[1] % self.size:
            raise TrainerError(
                f"--context_parallel {self.size} does not divide the {query.shape[1]} attention "
                "heads. Use a number that does."
            )
        repeats = self.size // math.gcd(self.size, key.shape[1])
        if repeats > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)

        whole = [self._swap(each, cut=1, join=2)[:, :, :length] for each in (query, key, value)]
        return self._swap(self._filled_up(attention(*whole), 2), cut=2, join=1)

    def _swap(self, tensor: Tensor, cut: int, join: int) -> Tensor:
        """Send each rank its slice along `cut`, and put what arrives together along `join`."""
        slices = torch.stack(tensor.tensor_split(self.size, cut))
        return torch.cat(self._exchange(slices).unbind(), join)

    def _exchange(self, rows: Tensor) -> Tensor:
        return rows if self.size == 1 else _Exchange.apply(rows, self._group)

    def _filled_up(self, tensor: Tensor, dim: int) -> Tensor:
        shape = list(tensor.shape)
        shape[dim] = -shape[dim] % self.size
        return torch.cat([tensor, tensor.new_zeros(shape)], dim) if shape[dim] else tensor


class _Exchange(torch.autograd.Function):
    """Rank r gets row r of every rank's tensor. That is its own transpose."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        received = rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, ctx.group), None
