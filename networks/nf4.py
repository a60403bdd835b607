"""A frozen linear layer whose weight is stored in 4 bits, with bitsandbytes' kernels.

bitsandbytes' own layer keeps its scales outside its parameter, where no backend would shard or
broadcast them. On some CPUs it also repacks its weight in eval mode, after which its gradients
are wrong. This one holds all its numbers in one plain tensor of bytes.
"""

import bitsandbytes as bnb
import torch
from torch import nn

BLOCK_SIZE = 64
"""So many weights share one scale."""


class NF4Linear(nn.Linear):
    """It derives from `nn.Linear` so that peft can give it an adapter."""

    def __init__(self, in_features: int, out_features: int, has_bias: bool) -> None:
        nn.Module.__init__(self)  # nn.Linear would allocate the weight in fp32.
        self.in_features, self.out_features = in_features, out_features
        count = in_features * out_features
        self.scale_bytes = 4 * -(-count // BLOCK_SIZE)
        packed = torch.empty(self.scale_bytes + -(-count // 2), dtype=torch.uint8)
        self.packed = nn.Parameter(packed, requires_grad=False)
        """The scales in fp32, and then the weights, two to a byte."""
        bias = nn.Parameter(torch.empty(out_features)) if has_bias else None
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """A copy in fp32, for code that reads a layer's weight."""
        if self.packed.is_meta:
            return torch.empty(self.out_features, self.in_features, device="meta")
        return bnb.functional.dequantize_4bit(*self._unpacked(torch.float32))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        codes, state = self._unpacked(inputs.dtype)
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        return bnb.matmul_4bit(inputs, codes, state, bias=bias)

    def _unpacked(self, dtype: torch.dtype) -> tuple[torch.Tensor, bnb.functional.QuantState]:
        state = bnb.functional.QuantState(
            absmax=self.packed[: self.scale_bytes].view(torch.float32),
            shape=torch.Size([self.out_features, self.in_features]),
            blocksize=BLOCK_SIZE,
            quant_type="nf4",
            dtype=dtype,
        )
        return self.packed[self.scale_bytes :, None], state


def packed_from(layer: nn.Linear) -> nn.Parameter:
    """`NF4Linear.packed`, from a layer of bitsandbytes or from a plain one."""
    codes, state = layer.weight.data, getattr(layer.weight, "quant_state", None)
    if state is None:
        codes, state = bnb.functional.quantize_4bit(codes, blocksize=BLOCK_SIZE, quant_type="nf4")
    packed = torch.cat([state.absmax.view(torch.uint8), codes.flatten()])
    return nn.Parameter(packed, requires_grad=False)
