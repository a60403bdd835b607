"""transformers' collators pad a model's inputs, and fail on the texts that those were made from."""

import inspect
from collections.abc import Mapping
from numbers import Number
from typing import Any

from torch import nn
from torch.utils.data import get_worker_info

from ..data.batching import Collator
from ..messages import notice
from .models import own_class_of, transformers_model_in

_READ_BY_COLLATORS = {"label", "labels", "label_ids", "special_tokens_mask"}


def collator_for(model: nn.Module, collator: Collator) -> Collator:
    if not getattr(collator, "__module__", "").startswith("transformers."):
        return collator
    forward = own_class_of(transformers_model_in(model) or model).forward
    encoded = getattr(getattr(collator, "tokenizer", None), "model_input_names", [])
    inputs = {*inspect.signature(forward).parameters, *encoded, *_READ_BY_COLLATORS}
    return _WithoutUnusedColumns(collator, inputs)


class _WithoutUnusedColumns:
    """Columns are left out only if the collator fails on them, as `training_step` may use any."""

    def __init__(self, collator: Collator, inputs: set[str]) -> None:
        self._collator, self._inputs = collator, inputs
        self._has_failed = False

    def __call__(self, samples: list[Any]) -> Any:
        unused = self._unused_columns(samples[0])
        if not unused:
            return self._collator(samples)
        if not self._has_failed:
            try:
                return self._collator([dict(sample) for sample in samples])
            except (ValueError, TypeError, RuntimeError):
                self._has_failed = True
            if get_worker_info() is None:
                names = ", ".join(unused)
                notice(f"the model takes no {names}, so the collator does not get that.", once=True)
        kept = [{name: each[name] for name in each if name not in unused} for each in samples]
        return self._collator(kept)

    def _unused_columns(self, sample: Any) -> list[str]:
        """A single number, such as a sample's weight, never stands in a collator's way."""
        if not isinstance(sample, Mapping):
            return []
        others = (name for name in sample if name not in self._inputs)
        return [name for name in others if not isinstance(sample[name], Number)]
