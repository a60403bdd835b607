"""Tell the models of transformers and peft from others."""

from typing import Any

from torch import nn


def is_peft_model(model: nn.Module) -> bool:
    return _derives_from(model, "peft", "PeftModel")


def transformers_model_in(model: Any) -> Any:
    """The model itself, or the one under its adapters. None for any other model."""
    base = model.get_base_model() if is_peft_model(model) else model
    return base if _derives_from(base, "transformers", "PreTrainedModel") else None


def own_class_of(model: nn.Module) -> Any:
    """FSDP gives a module a subclass of its class."""
    return next(each for each in type(model).__mro__ if "torch.distributed" not in each.__module__)


def _derives_from(model: nn.Module, package: str, name: str) -> bool:
    classes = type(model).__mro__
    return any(each.__name__ == name and each.__module__.startswith(package) for each in classes)
