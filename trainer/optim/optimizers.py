"""Build an optimizer from the flags, and check one that the user built."""

import inspect
import pkgutil
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..config import TrainConfig
from ..errors import TrainerError, require_extra
from ..messages import notice, notify
from .muon import MuonWithAdamW, hidden_matrices

_NO_CLOSURES = (
    "{} needs a closure, and that is not supported. Use an optimizer such as AdamW, or make the "
    "extra passes yourself in train_batch."
)


def optimizer_from_flags(model: nn.Module, config: TrainConfig) -> Optimizer:
    optimizer_class = _optimizer_class(config.optimizer, model)
    for argument, flag in (("lr", "learning_rate"), ("weight_decay", "weight_decay")):
        if config.optimizer_args.get(argument) is not None:
            raise TrainerError(f"Set --{flag}, not `{argument}` in --optimizer_args.")

    accepted = inspect.signature(optimizer_class).parameters
    arguments = {"lr": config.learning_rate, **config.optimizer_args}
    if config.weight_decay or "weight_decay" in accepted:
        arguments["weight_decay"] = config.weight_decay
    # It holds frozen weights too, as a callback may unfreeze them. Muon takes only matrices.
    takes_frozen = not issubclass(optimizer_class, torch.optim.Muon)
    trained = [
        p for p in model.parameters() if p.requires_grad or (takes_frozen and p.is_floating_point())
    ]
    can_fuse = "fused" in accepted and all(p.is_floating_point() for p in trained)
    is_adam = optimizer_class in (torch.optim.Adam, torch.optim.AdamW)
    if can_fuse and is_adam and "foreach" not in arguments:
        arguments.setdefault("fused", True)

    groups = _groups_by_decay(model, trained, config)
    if optimizer_class is MuonWithAdamW:
        groups = _split_for_muon(groups, hidden_matrices(model))
    try:
        return optimizer_class([group for group in groups if group["params"]], **arguments)
    except (TypeError, ValueError) as error:
        raise TrainerError(f"Cannot build --optimizer {config.optimizer}: {error}") from None


def _groups_by_decay(
    model: nn.Module, trained: list[nn.Parameter], config: TrainConfig
) -> list[dict[str, Any]]:
    """A parameter goes by the first pattern that its name matches, and otherwise by its shape."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)  # A tied weight has several.
    named_groups, others = [], trained
    for pattern, decay in config.weight_decay_by_name.items():
        matching = {p for p in others if any(fnmatchcase(name, pattern) for name in names[p])}
        if not matching:
            raise TrainerError(
                f"--weight_decay_by_name: no parameter is left for {pattern}. A pattern must match "
                f"a whole name, such as {names[trained[0]][0]}, and * stands for any text."
            )
        named_groups.append({"params": [p for p in others if p in matching], "weight_decay": decay})
        others = [p for p in others if p not in matching]
    if not config.weight_decay or config.decay_norms_and_biases:
        return [{"params": others}, *named_groups]
    return [
        {"params": [p for p in others if p.ndim >= 2]},
        {"params": [p for p in others if p.ndim < 2], "weight_decay": 0.0},
        *named_groups,
    ]


def _optimizer_class(name: str, model: nn.Module) -> Any:
    if name.lower() == "adamw_8bit":
        require_extra("quantize", "bitsandbytes")
        name = "bitsandbytes.optim.AdamW8bit"
    if "." in name or ":" in name:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise TrainerError(f"Cannot import --optimizer {name}: {error}.") from None
        if not _is_optimizer_class(found):
            raise TrainerError(f"--optimizer {name} is no subclass of torch.optim.Optimizer.")
        return found
    classes = {k.lower(): v for k, v in vars(torch.optim).items() if _is_optimizer_class(v)}
    classes["muon_adamw"] = MuonWithAdamW
    if any(parameter.ndim != 2 for parameter in model.parameters() if parameter.requires_grad):
        # torch's own Muon takes nothing but matrices.
        classes["muon"] = MuonWithAdamW
    elif name.lower() == "muon":
        notice("all that is trained is a matrix, so this is torch's Muon. See muon_adamw.")
    if name.lower() not in classes:
        raise TrainerError(
            f"There is no optimizer {name}. Give a class's import path, or choose from: "
            f"{', '.join(sorted([*classes, 'adamw_8bit']))}."
        )
    return classes[name.lower()]


def _is_optimizer_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer


def _split_for_muon(groups: list[dict[str, Any]], hidden: set[Any]) -> list[dict[str, Any]]:
    count = sum(parameter.requires_grad for parameter in hidden)
    notify(f"Muon steps {count} hidden matrices, and AdamW all other parameters.")
    return [
        {**group, "params": [p for p in group["params"] if (p in hidden) == use], "use_muon": use}
        for group in groups
        for use in (True, False)
    ]


def by_name(built: Any) -> Mapping[str, Any]:
    """Optimizers, or what belongs to each. A single one has the empty name."""
    return built if isinstance(built, dict) else {"": built}


def check_optimizers(built: Any, model: nn.Module) -> Any:
    if not isinstance(built, Mapping):
        return check_optimizer(built, model)
    if not built or built.keys() & {"lr_scheduler", "scheduler"}:
        raise TrainerError(
            "build_optimizer must return an optimizer, or a dict of named ones. A scheduler goes "
            "in build_scheduler."
        )
    for name, optimizer in built.items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
            raise TrainerError(
                f"An optimizer's name is made of letters, digits, _ and -: {name!r}."
            )
        check_optimizer(optimizer, model, may_be_frozen=len(built) > 1)
    return dict(built)


def check_optimizer(optimizer: Any, model: nn.Module, may_be_frozen: bool = False) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TrainerError(
            f"build_optimizer returned {type(optimizer).__name__}, not an Optimizer. For several "
            'optimizers, return a dict that names them: {"critic": ..., "generator": ...}.'
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise TrainerError(_NO_CLOSURES.format(type(optimizer).__name__))
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if foreign := held - set(model.parameters()):
        raise TrainerError(
            f"The optimizer holds {len(foreign)} parameters that are not the model's. Build it "
            "from the `model` argument, and put a loss that has weights inside the model."
        )
    if not (may_be_frozen or any(parameter.requires_grad for parameter in held)):
        raise TrainerError("The model has no parameters to train: all are frozen.")
    return optimizer


def unfuse(optimizers: Iterable[Optimizer]) -> None:
    for optimizer in optimizers:
        for group in (optimizer.defaults, *optimizer.param_groups):
            if group.get("fused"):
                group["fused"] = None


def step_optimizer(optimizer: Optimizer) -> None:
    try:
        optimizer.step()
    except Exception as error:
        # Some optimizers give their closure a default, and insist on one only now.
        if "closure" in str(error).lower():
            raise TrainerError(_NO_CLOSURES.format(type(optimizer).__name__)) from error
        raise
