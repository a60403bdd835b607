"""Training and evaluation mode, always changed through `train()`, which a module may override."""

from collections.abc import Mapping

from torch import nn


def start_training_mode(model: nn.Module) -> None:
    """Pretrained models arrive in eval mode. Only a frozen part that was put in it stays so."""
    kept_in_eval = [
        part
        for module in model.modules()
        for part in module.children()
        if module.training
        and not (part.training or any(p.requires_grad for p in part.parameters()))
    ]
    model.train()
    for part in kept_in_eval:
        part.eval()


def modes_of(model: nn.Module) -> dict[str, bool]:
    return {path: module.training for path, module in model.named_modules()}


def set_modes(model: nn.Module, modes: Mapping[str, bool]) -> None:
    """From the top down, as a call reaches all the modules below it."""
    for path, module in model.named_modules():
        if modes.get(path, module.training) != module.training:
            module.train(modes[path])


def overrides_train(model: nn.Module) -> bool:
    return any(type(module).train is not nn.Module.train for module in model.modules())
