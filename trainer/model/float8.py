"""`--fp8`: the blocks' wide linear layers multiply in 8 bits while they train, through torchao."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import TrainerError, require_extra
from ..messages import notice, warn
from .attached import replace_forward

LEAST_WIDTH = 128
"""A narrower layer, such as an adapter's, would spend more on the casts than it saves."""


def train_in_float8(blocks: list[nn.Module], device: torch.device) -> None:
    require_extra("fp8")
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    layers: list[Any] = [
        layer for block in blocks for layer in block.modules() if _is_suitable(layer)
    ]
    if not layers:
        raise TrainerError(
            "--fp8 is for the nn.Linear layers in the model's --blocks whose two widths are "
            f"multiples of 16 and at least {LEAST_WIDTH}. This model has none."
        )
    has_kernels = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    options = Float8LinearConfig(emulate=not has_kernels, pad_inner_dim=True)
    for layer in layers:
        twin = Float8Linear.from_float(layer, options)
        # The layer stays in the model with its hooks, and the twin sees what an engine puts in it.
        twin._parameters = layer._parameters
        replace_forward(layer, partial(_forward, layer, twin))
    notice(
        f"{len(layers)} layers train in FP8. They are scaled by each micro-batch's largest "
        "value, so the update depends on the micro-batch size, but not on the ranks."
    )
    if not has_kernels:
        warn("this device has no FP8 kernels, so they are emulated, which is slower.")


def _is_suitable(layer: Any) -> bool:
    return (
        type(layer) is nn.Linear
        and "forward" not in vars(layer)
        and all(width >= LEAST_WIDTH and width % 16 == 0 for width in layer.weight.shape)
    )


def _forward(layer: nn.Linear, twin: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """In evaluation, a sample's result must not depend on the others in its batch."""
    return twin.forward(inputs) if layer.training else nn.Linear.forward(layer, inputs)
