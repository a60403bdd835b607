"""transformers' collators pad a model's inputs, and fail on the texts that those were made from."""

import inspect
from collections.abc import Mapping
from numbers import Number
from typing import Any

import torch
from torch import nn
from torch.utils.data import get_worker_info

from ..data.batching import Collator
from ..messages import notice
from .models import own_class_of, transformers_model_in

_READ_BY_COLLATORS = {"label", "labels", "label_ids", "special_tokens_mask"}


def collator_for(model: nn.Module, collator: Collator) -> Collator:
    owners = (collator, *type(collator).__mro__)  # It may be a function, or of a subclass.
    if not any(str(getattr(each, "__module__", "")).startswith("transformers.") for each in owners):
        return collator
    forward = own_class_of(transformers_model_in(model) or model).forward
    encoded = getattr(getattr(collator, "tokenizer", None), "model_input_names", [])
    inputs = {*inspect.signature(forward).parameters, *encoded, *_READ_BY_COLLATORS}
    return _WithoutUnusedColumns(collator, inputs)


class _WithoutUnusedColumns:
    """Columns are left out only if the collator fails on them, as `training_step` may use any."""

    def __init__(self, collator: Collator, inputs: set[str]) -> None:
        self._collator, self._inputs = collator, inputs
        self._failures = 0

    def __call__(self, samples: list[Any]) -> Any:
        if not isinstance(samples[0], Mapping):
            return self._collator(samples)
        first = samples[0]
        unused = [n for n in first if n not in self._inputs and not isinstance(first[n], Number)]
        # Soft labels and weights are floats. What a text was tokenized from is not.
        attempts = [[], [name for name in unused if not _holds_floats(first[name])], unused]
        while self._failures < 2 and unused:
            try:
                return self._without(attempts[self._failures], samples)
            except (ValueError, TypeError, RuntimeError):
                self._failures += 1
        return self._without(unused, samples)

    def _without(self, columns: list[str], samples: list[Any]) -> Any:
        batch = self._collator([{n: each[n] for n in each if n not in columns} for each in samples])
        if columns and get_worker_info() is None:
            names = ", ".join(map(repr, columns))
            notice(f"the model does not take the columns {names}, so they are left out.", once=True)
        return batch


def _holds_floats(value: Any) -> bool:
    try:
        return torch.as_tensor(value).is_floating_point()
    except (ValueError, TypeError, RuntimeError):
        return False
