"""Some layers' arithmetic in faster or leaner forms. The results are those of the usual ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn


def token_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Each row's loss. It makes one more tensor of the logits' size, where torch's makes three."""
    return _CrossEntropy.apply(logits, targets)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        log_shares = logits.log_softmax(-1, dtype=torch.float32)
        ctx.save_for_backward(log_shares, targets)
        return -log_shares.gather(1, targets[:, None])[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        # In place, so a second backward pass through the same loss is an error.
        log_shares, targets = ctx.saved_tensors
        slopes = log_shares.exp_()
        slopes[torch.arange(len(targets), device=targets.device), targets] -= 1
        return slopes.mul_(gradient[:, None]), None


@contextmanager
def for_few_rows(model: nn.Module) -> Iterator[None]:
    """Inside, linear layers put their weight first, which a CPU does faster for up to 64 rows."""
    layers = [m for m in model.modules() if type(m) is nn.Linear and "forward" not in vars(m)]
    for layer in layers:
        layer.forward = partial(_weight_first, layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _weight_first(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    outputs = (layer.weight @ inputs.reshape(-1, layer.in_features).T).T.contiguous()
    if layer.bias is not None:
        outputs += layer.bias
    return outputs.view(*inputs.shape[:-1], -1)


def make_lora_lean(model: nn.Module) -> None:
    """Let peft's LoRA layers scale the narrow product, and add the wide one as it is computed."""
    from peft.tuners.lora import Linear

    for layer in model.modules():
        if type(layer) is Linear and _is_plain_lora(layer):
            layer.forward = partial(_adapted, layer)


def _is_plain_lora(layer: Any) -> bool:
    return not layer.lora_variant and all(up.bias is None for up in layer.lora_B.values())


def _adapted(layer: Any, inputs: torch.Tensor, **options: Any) -> torch.Tensor:
    if options or layer.disable_adapters or layer.merged or len(layer.active_adapters) != 1:
        return type(layer).forward(layer, inputs, **options)
    name, rows = layer.active_adapters[0], inputs.flatten(0, -2)
    outputs = layer.base_layer(rows)
    narrow = layer.lora_A[name](layer.lora_dropout[name](rows)) * layer.scaling[name]
    # Another forward than torch's, as for FP8, may return what autograd lets nobody write to.
    is_writable = not torch.compiler.is_compiling() and "forward" not in vars(layer.base_layer)
    add = outputs.addmm_ if is_writable else outputs.addmm
    outputs = add(narrow.to(outputs.dtype), layer.lora_B[name].weight.T.to(outputs.dtype))
    return outputs.unflatten(0, inputs.shape[:-1])
