"""Slips in a user's classes that Python accepts, and that would otherwise pass in silence."""

import difflib
import inspect
from collections.abc import Iterator
from types import CodeType

from ..config import TrainConfig, field_default
from ..errors import TrainerError
from ..messages import warn

_LIBRARY = __name__.partition(".")[0]
_PORTED = {
    "build_optimizer": "configure_optimizers create_optimizer get_optimizer",
    "build_scheduler": "create_scheduler configure_schedulers lr_scheduler_step",
    "build_model": "configure_model model_init",
    "build_callbacks": "configure_callbacks",
    "build_collator": "collate_fn data_collator",
    "build_dataset": "train_dataloader val_dataloader test_dataloader predict_dataloader "
    "get_train_dataloader get_eval_dataloader",
    "training_step": "compute_loss train_step",
    "eval_step": "validation_step val_step test_step prediction_step",
    "eval_loop": "evaluation_loop validation_loop",
    "compute_metrics": "on_validation_epoch_end validation_epoch_end on_test_epoch_end",
    "task_state": "on_save_checkpoint",
    "load_task_state": "on_load_checkpoint",
    "on_start": "on_train_start on_train_begin on_fit_start",
    "before_update": "on_before_optimizer_step on_after_backward on_pre_optimizer_step",
    "on_step_end": "on_train_batch_end on_batch_end",
    "on_epoch_end": "on_train_epoch_end training_epoch_end",
    "on_evaluate": "on_validation_end on_validation_epoch_end",
    "on_end": "on_train_end on_fit_end",
}
"""Each hook of ours, with the names that it has in Lightning and Hugging Face's Trainer."""


def check_config_class(config_class: type, warns: bool = True) -> None:
    """A dataclass takes no notice of a default that lacks the decorator or an annotation."""
    for owner in (each for each in config_class.__mro__ if issubclass(each, TrainConfig)):
        is_dataclass = "__dataclass_fields__" in vars(owner)
        annotated, fields = inspect.get_annotations(owner), owner.__dataclass_fields__
        for name, value in vars(owner).items():
            is_value = not (name.startswith("_") or name.isupper() or hasattr(value, "__get__"))
            if not is_value or callable(value) or (is_dataclass and name in annotated):
                continue
            remedy = f"Annotate it, as in `{name}: {type(value).__name__} = {value!r}`"
            if not is_dataclass:
                remedy = f"Put @dataclass above {owner.__name__}, and annotate each field"
            if name not in fields and warns:
                warn(f"{owner.__name__}.{name} is no flag, and is not stored. {remedy}.", once=True)
            if name in fields and field_default(fields[name]) != value:
                raise TrainerError(
                    f"{owner.__name__} sets {name} to {value!r}, which would be ignored. {remedy}."
                )


def check_hook_names(users_class: type, base: type, other_base: type) -> None:
    """Warn of a method that looks like a hook of `base` or `other_base`, and that nothing calls."""
    own = [cls for cls in users_class.__mro__ if not cls.__module__.startswith(f"{_LIBRARY}.")]
    methods = [(k, v) for cls in own for k, v in vars(cls).items() if inspect.isfunction(v)]
    called = {name for _, method in methods for name in names_in(method.__code__)}
    hooks, others = _hooks_of(base), _hooks_of(other_base)
    for name in sorted(dict(methods).keys() - called - set(hooks)):
        ported = [hook for hook in hooks + others if name in _PORTED.get(hook, "").split()]
        alike = [hook for hook in others if hook == name and hook.startswith(("on_", "before_"))]
        if right := ported or alike or difflib.get_close_matches(name, hooks, n=1, cutoff=0.87):
            place = "" if right[0] in hooks else f", in a {other_base.__name__}"
            warn(
                f"nothing calls {users_class.__name__}.{name}. The hook is named "
                f"{right[0]}{place}.",
                once=True,
            )


def _hooks_of(base: type) -> list[str]:
    return [name for name, value in vars(base).items() if inspect.isfunction(value)]


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
