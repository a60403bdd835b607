"""Half precision, written once for every backend and device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ..config import TrainConfig
from ..errors import TrainerError
from ..messages import notice
from ..torch_internals import NormWithStatistics, tree_map_only

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast_for(precision: str, device: torch.device) -> Callable[[], AbstractContextManager]:
    if precision == "fp32":
        return nullcontext
    # The cache would keep a whole copy of a sharded model alive through an evaluation.
    return partial(torch.autocast, device.type, DTYPES[precision], cache_enabled=False)


def allow_tf32(is_allowed: bool | None) -> None:
    if is_allowed is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_allowed


def check_device_has(precision: str, device: torch.device) -> None:
    lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
    if precision == "bf16" and lacks_bf16:
        name = torch.cuda.get_device_name(device)
        raise TrainerError(f"The {name} has no bf16. Use --precision fp16 or fp32.")


def prepare_precision(model: nn.Module, config: TrainConfig, device: torch.device) -> None:
    """Leave trained parameters in fp32. With `half_weights`, the backend then halves its copies."""
    check_device_has(config.precision, device)
    half = DTYPES[config.precision]
    widened = 0
    for parameter in model.parameters():
        if config.half_weights and not parameter.requires_grad and parameter.is_floating_point():
            parameter.data = parameter.data.to(half)
        elif parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()
            widened += 1
    if widened and not config.half_weights:
        notice(f"{widened} half-precision parameters are held in fp32. See --half_weights.")

    for module in model.modules():
        if config.half_weights and isinstance(module, NormWithStatistics):
            for name, buffer in module.named_buffers():
                setattr(module, name, buffer.to(half) if buffer.is_floating_point() else buffer)
        if config.half_weights and module._parameters and not module._modules:
            # Autocast leaves some layers' inputs in fp32, which half weights cannot meet.
            module.register_forward_pre_hook(partial(_cast_inputs, half))
        if isinstance(module, nn.RNNBase) and half != torch.float32 and device.type == "cpu":
            # On many CPUs, oneDNN has no recurrent layers in half precision.
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]


def _cast_inputs(half: torch.dtype, module: nn.Module, inputs: Any) -> Any:
    # Inside `whole_weights`, the module holds its fp32 masters.
    types = (p.dtype for p in module._parameters.values() if p is not None)
    dtype = next((each for each in types if each.is_floating_point), half)
    return tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs
    )


class LossScaler:
    """Keeps fp16 gradients out of the range where they vanish, by torch's GradScaler's rule.

    That class expects to step a plain optimizer itself, which an engine does not allow.
    """

    GROWTH_INTERVAL = 2000

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.scale = 2.0**16 if enabled else 1.0
        self.good_steps = 0

    def update(self, is_finite: bool) -> bool:
        """Adjust the scale. Returns whether a lower one may cure this step's overflow."""
        self.good_steps = self.good_steps + 1 if is_finite else 0
        if self.good_steps == self.GROWTH_INTERVAL:
            self.scale, self.good_steps = self.scale * 2, 0
        if is_finite or self.scale <= 1:
            return False
        self.scale /= 2
        return True

    def state_dict(self) -> dict[str, Any] | None:
        return {"scale": self.scale, "good_steps": self.good_steps} if self.enabled else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if self.enabled and state:
            self.scale, self.good_steps = state["scale"], state["good_steps"]
