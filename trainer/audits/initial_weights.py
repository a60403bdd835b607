"""Weights from `init_from` must not go into a model that is built with other settings by mistake.

A field that says `describes_weights` is inherited. This is for the user's fields that say nothing.
"""

import re
from typing import Any

from ..config import TrainConfig, chosen_names, stored_settings, traits_of
from ..errors import TrainerError
from ..messages import notice
from ..run.find_weights import Weights
from ..run.settings import changes_since
from ..task import Task
from .users_code import names_in_method

_FOR_TRAINING = re.compile("drop|freez|frozen|init")
"""Such settings are usually meant to differ between the stages of a training."""


def check_initial_settings(task: Task, weights: Weights) -> None:
    config: TrainConfig = task.config
    stored = weights.stored_settings
    chosen, named = chosen_names(config), names_in_method(task, "build_model")
    to_report: dict[str, Any] = {}
    for name, traits in traits_of(type(config)).items():
        if name in TrainConfig.__dataclass_fields__ or name not in stored:
            continue
        if not changes_since({name: stored[name]}, config):
            continue
        builds_model = traits.describes_weights is None and name in named
        is_for_training = isinstance(stored[name], bool) or _FOR_TRAINING.search(name)
        if builds_model and not is_for_training and name not in chosen:
            now = stored_settings(config)[name]
            raise TrainerError(
                f"{weights.path} was trained with {name} {stored[name]}, and build_model would "
                f"now get {now}. Give --{name} to say which you mean. If the weights always need "
                "their own value, declare it with setting(..., describes_weights=True)."
            )
        if traits.describes_weights or name not in chosen:
            to_report[name] = stored[name]
    if changes := changes_since(to_report, config):
        notice(f"the initial weights were trained with other settings: {', '.join(changes)}.")
