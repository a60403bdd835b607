"""torch_xla's BatchNorm keeps the biased variance of each batch, where torch keeps the unbiased."""

from typing import Any

import torch
from torch import nn

from ...errors import TrainerError
from ...model.attached import Hook
from ...model.buffers import BATCH_NORMS
from ...torch_internals import NormWithStatistics


def correct_running_variances(model: nn.Module) -> None:
    old_variances: dict[nn.Module, torch.Tensor] = {}

    def before(norm: Any, inputs: object) -> None:
        if norm.training:
            old_variances[norm] = norm.running_var.clone()

    def after(norm: Any, inputs: tuple[torch.Tensor, ...], output: object) -> None:
        if (old := old_variances.pop(norm, None)) is not None:
            values_per_feature = inputs[0].numel() // norm.num_features
            added = norm.running_var - (1 - norm.momentum) * old
            norm.running_var = norm.running_var + added / (values_per_feature - 1)

    for path, module in model.named_modules():
        if not (isinstance(module, NormWithStatistics) and module.track_running_stats):
            continue
        if not isinstance(module, BATCH_NORMS) or module.momentum is None:
            raise TrainerError(
                f"The xla backend would keep a wrong running variance in {path}. It keeps running "
                "statistics only in a BatchNorm that has a momentum."
            )
        module.register_forward_pre_hook(Hook(before))
        module.register_forward_hook(Hook(after))
