"""The output layer and its cross-entropy, a chunk of tokens at a time.

With a large vocabulary, the logits are most of a step's memory, and here they never exist whole.
torch's `linear_cross_entropy` has no soft cap, and arrived only in 2.13.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from .lean import token_cross_entropy

_CHUNKS = 8
_LEAST_LOGITS, _MOST_LOGITS = 2**22, 2**28
"""In a chunk. Smaller ones cost time, and larger ones gain none."""


@dataclass(frozen=True)
class LogitTransform:
    """What a model does after its output layer: `cap * tanh(scale * x / cap)`, or only scale."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """It overwrites them."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_() * self.cap
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def at(self, temperature: float) -> "LogitTransform":
        """This, and then a division by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)


def z_losses(logits: Tensor) -> Tensor:
    """For each row: the square of the log of its softmax's normaliser, as in PaLM."""
    return logits.float().logsumexp(-1).square()


def chunk_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    upstream: Tensor | None,
    needs_gradient: bool,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """Each token's loss, and the gradient at the layer's output. No `upstream` means ones."""
    logits, targets = F.linear(hidden, weight, bias), targets[:, None]
    if transform.cap or transform.scale != 1:
        logits = transform(logits.float())
    log_shares = logits.log_softmax(-1, dtype=torch.float32)
    losses = surprise = -log_shares.gather(1, targets)[:, 0]
    at_targets = torch.expm1(-surprise)[:, None]
    if z_loss:
        log_normalisers = logits.gather(1, targets)[:, 0] + surprise
        losses = surprise + z_loss * log_normalisers.square()
    if not needs_gradient:
        return losses, None

    gradient = log_shares.exp_()
    if z_loss:
        gradient *= (1 + 2 * z_loss * log_normalisers)[:, None]
        at_targets = gradient.gather(1, targets) - 1
    if torch.compiler.is_compiling():  # which cannot fuse a scatter
        gradient -= (torch.arange(len(weight), device=targets.device) == targets).float()
    else:
        gradient.scatter_(1, targets, at_targets)
    if transform.cap:
        gradient *= logits.div_(transform.cap).square_().neg_().add_(1)
    if transform.scale != 1:
        gradient *= transform.scale
    if upstream is not None:
        gradient *= upstream[:, None]
    return losses, gradient.to(hidden.dtype)


@dataclass(frozen=True)
class OutputLoss:
    transform: LogitTransform = LogitTransform()
    is_summed: bool = True
    """Whether the losses go through `sum()`. If so, the forward pass makes the gradients too, which
    saves computing the logits again. Any other use of them is still right."""
    work: Callable[..., tuple[Tensor, Tensor | None]] = chunk_losses
    """That, or its compiled form."""
    z_loss: float = 0.0
    """The weight of `z_losses` in each token's loss."""

    def __call__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Tensor:
        """(tokens, width) and (tokens,) -> each token's loss, in fp32."""
        if len(_chunks(len(hidden), len(weight))) == 1 and self.work is chunk_losses:
            logits = F.linear(hidden, weight, bias)  # so few that autograd's own way is faster
            if self.transform != LogitTransform():
                logits = self.transform(logits.float())
            losses = token_cross_entropy(logits, targets)
            return losses + self.z_loss * z_losses(logits) if self.z_loss else losses
        kind = hidden.device.type
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if is_cast else weight.dtype
        # fp16 needs the loss scale in its gradients, and only the backward pass brings that.
        is_early = self.is_summed and torch.is_grad_enabled() and dtype != torch.float16
        # A view, as a sharded backend lends a weight to torch's operations only.
        weight, bias = (None if each is None else each.view_as(each) for each in (weight, bias))  # type: ignore[assignment]
        return _InChunks.apply(hidden, weight, bias, targets, self, dtype, is_early)

    def run(
        self, inputs: Any, dtype: torch.dtype, upstream: Tensor | None, wanted: tuple[bool, ...]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The losses, and the `wanted` ones of the gradients of hidden, weight and bias."""
        cast: list[Any] = [x if x is None else x.detach().to(dtype) for x in inputs[:3]]
        hidden, weight, bias = cast
        targets, losses = inputs[3], hidden.new_empty(len(hidden), dtype=torch.float32)
        to_hidden, to_weight, to_bias = (
            torch.zeros_like(each, dtype=kind) if is_wanted else None
            for each, kind, is_wanted in zip(
                cast, (dtype, torch.float32, torch.float32), wanted, strict=True
            )
        )
        for rows in _chunks(len(hidden), len(weight)):
            # Copies, or a compiled function would be specialised on each chunk's place.
            some = [x if x is None else x[rows].clone() for x in (hidden, targets, upstream)]
            losses[rows], gradient = self.work(
                some[0], weight, bias, some[1], self.transform, some[2], any(wanted), self.z_loss
            )
            if gradient is None:
                continue
            if to_hidden is not None:
                torch.mm(gradient, weight, out=to_hidden[rows])
            if to_weight is not None and dtype == to_weight.dtype:
                to_weight.addmm_(gradient.T, hidden[rows])
            elif to_weight is not None:
                to_weight += gradient.T @ hidden[rows]
            if to_bias is not None:
                to_bias += gradient.sum(0, dtype=torch.float32)
            del gradient  # before the next chunk's logits are made
        return losses, [to_hidden, to_weight, to_bias]


def _chunks(tokens: int, vocabulary: int) -> list[slice]:
    logits = tokens * vocabulary
    count = min(tokens, max(min(_CHUNKS, logits // _LEAST_LOGITS), -(-logits // _MOST_LOGITS)))
    return [slice(n * tokens // count, (n + 1) * tokens // count) for n in range(count)]


def _on_plain_tensors(device: torch.device) -> ExitStack:
    """Without autocast, and without a sharded backend's watching, which cannot be compiled."""
    stack = ExitStack()
    if torch.amp.is_autocast_available(device.type):
        stack.enter_context(torch.autocast(device.type, enabled=False))
    while _get_current_function_mode():
        stack.enter_context(_pop_mode_temporarily())
    return stack


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.loss, ctx.dtype, ctx.is_early = arguments
        wanted = tuple(ctx.is_early and each for each in ctx.needs_input_grad[:3])
        with _on_plain_tensors(inputs[0].device):
            losses, gradients = ctx.loss.run(inputs, ctx.dtype, None, wanted)
        ctx.save_for_backward(*inputs, *gradients)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, to_hidden, to_weight, to_bias = ctx.saved_tensors
        if ctx.is_early and upstream.stride() == (0,) and len(upstream):  # as `sum()` leaves it
            early = (to_hidden, to_weight, to_bias)
            gradients = [each if each is None else each * upstream[:1] for each in early]
        else:
            with _on_plain_tensors(upstream.device):
                _, gradients = ctx.loss.run(inputs, ctx.dtype, upstream, ctx.needs_input_grad[:3])
        return (*gradients, None, None, None, None)
