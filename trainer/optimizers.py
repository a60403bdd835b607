"""Build an optimizer from the flags, and check one that the user built."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .config import TrainConfig
from .errors import TrainerError, notify

_ELEMENTWISE = {
    *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD"),
    *("Adagrad", "Adadelta", "Lion", "FusedAdam", "DeepSpeedCPUAdam"),
}


def optimizer_from_flags(model: nn.Module, config: TrainConfig) -> Optimizer:
    classes = {
        name.lower(): value
        for name, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
    }
    optimizer_class: Any = classes.get(config.optimizer.lower())
    if optimizer_class is None:
        raise TrainerError(
            f"There is no optimizer {config.optimizer}. Choose from: {', '.join(sorted(classes))}."
        )
    for argument, flag in (("lr", "learning_rate"), ("weight_decay", "weight_decay")):
        if argument in config.optimizer_args:
            raise TrainerError(f"Set --{flag}, not `{argument}` in --optimizer_args.")

    accepted = inspect.signature(optimizer_class).parameters
    arguments = {"lr": config.learning_rate, **config.optimizer_args}
    if config.weight_decay or "weight_decay" in accepted:
        arguments["weight_decay"] = config.weight_decay
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    can_fuse = "fused" in accepted and all(p.is_floating_point() for p in trained)
    if can_fuse and config.optimizer.lower() in ("adam", "adamw") and "foreach" not in arguments:
        arguments.setdefault("fused", True)

    groups: list[dict[str, Any]] = [{"params": trained}]
    if config.weight_decay and not config.decay_norms_and_biases:
        groups = [
            {"params": [p for p in trained if p.ndim >= 2]},
            {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
        ]
    try:
        return optimizer_class([group for group in groups if group["params"]], **arguments)
    except (TypeError, ValueError) as error:
        raise TrainerError(f"Cannot build --optimizer {config.optimizer}: {error}") from None


def check_optimizer(optimizer: Any, model: nn.Module) -> Optimizer:
    """Leave the optimizer with exactly the parameters that the model trains."""
    if not isinstance(optimizer, Optimizer):
        raise TrainerError(
            f"build_optimizer returned {type(optimizer).__name__}, not one Optimizer. Several "
            "optimizers are not supported: use one, with a parameter group for each setting."
        )
    is_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    if is_sparse or isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise TrainerError(
            "Sparse gradients, and optimizers that need a closure, are not supported. "
            "Use dense embeddings and an optimizer such as AdamW."
        )
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if foreign := held - set(model.parameters()):
        raise TrainerError(
            f"The optimizer holds {len(foreign)} parameters that are not the model's. Build it "
            "from the `model` argument, and put a loss that has weights inside the model."
        )
    missing = [name for name, p in model.named_parameters() if p.requires_grad and p not in held]
    if missing:
        notify(f"Notice: not in the optimizer, and so frozen: {', '.join(missing)}.")
        for name in missing:
            model.get_parameter(name).requires_grad_(False)
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
        group.pop("param_names", None)
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    if not optimizer.param_groups:
        raise TrainerError("The model has no parameters to train: all are frozen.")
    return optimizer


def require_elementwise(optimizer: Optimizer, backend: str) -> None:
    """A rank that steps a slice of a tensor gets the right result only element by element."""
    names = {cls.__name__ for cls in type(optimizer).__mro__}
    if not getattr(optimizer, "elementwise", names & _ELEMENTWISE):
        raise TrainerError(
            f"{type(optimizer).__name__} would give wrong updates under {backend}, where it sees "
            "slices of tensors. Use ddp_train.py, or an optimizer such as AdamW. If it does treat "
            "each element by itself, set `elementwise = True` on it."
        )


def release_parameters(optimizer: Optimizer, model: nn.Module) -> list[list[str]]:
    """Empty the groups, so that they keep no whole tensor alive. Returns the names they held."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    held = [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = []
    optimizer.state.clear()
    return held


def hold_parameters(
    optimizer: Optimizer, held: list[list[str]], tensors: dict[str, torch.Tensor]
) -> None:
    """Fill the groups again, with the tensors that now stand for those names."""
    for group, names in zip(optimizer.param_groups, held, strict=True):
        group["params"] = [tensors[name] for name in names if name in tensors]
    if isinstance(optimizer, torch.optim.Adagrad):  # which makes its state when it is built
        optimizer.state = type(optimizer)(optimizer.param_groups, **optimizer.defaults).state
