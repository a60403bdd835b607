"""A LightningModule is a plain module here. Refuse one that counts on Lightning's trainer."""

import inspect
import re
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property, partial
from types import FunctionType

from torch import nn

from ..config import TrainConfig, chosen_names
from ..errors import TrainerError
from ..messages import notice
from ..task import Task, overrides
from .class_mistakes import names_in

_LIBRARY = __name__.partition(".")[0]
_WITHOUT_PART_IN_TRAINING = re.compile(
    r"forward|teardown|(training|validation|test|predict)_step|\w+_dataloader|on_(test|predict)_\w+"
)
"""Nobody can overlook these: a run needs the trainer's own methods for them, or does not train."""
_SET_BY_LIGHTNING = {
    "global_step": "the trainer's step - 1",
    "current_epoch": "the trainer's epoch",
}
"""Without Lightning's trainer, these stay 0. Its other attributes raise an error when used."""


def check_lightning_modules(task: Task, cleanup: ExitStack) -> None:
    for module in task.model.modules():
        base = next((c for c in type(module).__mro__ if c.__name__ == "LightningModule"), None)
        if base and any(parameter.requires_grad for parameter in module.parameters()):
            _check(task, type(module), base)
            _refuse_reading_counters(type(module), base, cleanup)


def _refuse_reading_counters(module_class: type, base: type, cleanup: ExitStack) -> None:
    """Code outside the class, which `_check` does not see, may read them too."""

    def refuse(name: str, module: nn.Module) -> None:
        raise TrainerError(
            f"A LightningModule's {name} would stay 0. Use {_SET_BY_LIGHTNING[name]}."
        )

    for name in _SET_BY_LIGHTNING:
        if inspect.getattr_static(module_class, name, None) is inspect.getattr_static(
            base, name, 0
        ):
            setattr(module_class, name, property(partial(refuse, name)))
            cleanup.callback(delattr, module_class, name)


def _check(task: Task, module_class: type, base: type) -> None:
    own_classes = [each for each in module_class.__mro__ if each not in base.__mro__]
    members = {name: value for each in own_classes[::-1] for name, value in vars(each).items()}
    methods = {name: method for name, value in members.items() if (method := _function_of(value))}
    used = _names_reached(methods, {"forward", *_names_used_by([task, *task.callbacks])})

    hooks = [
        name
        for name in methods
        if inspect.isfunction(inspect.getattr_static(base, name, None))
        and not hasattr(nn.Module, name)
        and not _WITHOUT_PART_IN_TRAINING.fullmatch(name)
        and name not in used
    ]
    configured = _names_reached(methods, {"configure_optimizers"}) - {"configure_optimizers"}
    if "configure_optimizers" in hooks and _has_own_optimizer(task, configured):
        hooks.remove("configure_optimizers")
        notice(f"nothing calls {module_class.__name__}.configure_optimizers.")
    faults = []
    has_scheduler = overrides(task, "build_scheduler") or task.config.scheduler != "constant"
    if not has_scheduler and any(re.search("[Ss]chedul|LR$", name) for name in configured):
        faults.append("Its scheduler would be lost. Return one from build_scheduler.")
    if hooks:
        faults.append(
            f"Nothing would call {', '.join(hooks)}. Call each from the trainer's or a Callback's "
            "method of the same purpose. To go without one, set it to None in the class."
        )
    for name, instead in _SET_BY_LIGHTNING.items():
        if name in used and name not in members:
            faults.append(f"Its {name} would stay 0. Pass it {instead}.")
    if faults:
        raise TrainerError(
            f"{module_class.__name__} is a LightningModule that needs Lightning's trainer. "
            f"{' '.join(faults)} The manual's page on porting has a table."
        )


def _has_own_optimizer(task: Task, configured: set[str]) -> bool:
    """A rate alone will do where the module asks for the default optimizer anyway."""
    config = task.config

    def is_set(name: str) -> bool:
        return name in chosen_names(config) or getattr(config, name) != getattr(TrainConfig, name)

    is_same_class = config.optimizer in {name.lower() for name in configured}
    has_flags = is_set("optimizer") or (is_set("learning_rate") and is_same_class)
    return has_flags or overrides(task, "build_optimizer")


def _names_used_by(owners: Iterable[object]) -> set[str]:
    classes = (each for owner in owners for each in type(owner).__mro__)
    users = (each for each in classes if not each.__module__.startswith(f"{_LIBRARY}."))
    functions = (_function_of(value) for each in users for value in vars(each).values())
    return {name for function in functions if function for name in names_in(function.__code__)}


def _names_reached(methods: dict[str, FunctionType], starts: set[str]) -> set[str]:
    """`starts`, the names in the methods that they name, and so on."""
    reached, pending = set(), list(starts)
    while pending:
        name = pending.pop()
        if name not in reached and name in methods:
            pending += names_in(methods[name].__code__)
        reached.add(name)
    return reached


def _function_of(member: object) -> FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, cached_property):
        member = member.func
    return inspect.unwrap(member) if inspect.isfunction(member) else None
