"""The export of a trainer that defines none: a folder for `from_pretrained`."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..messages import warn
from ..model.shards import empty_parameters
from ..store.atomic import DISK_IS_FULL, delete
from .models import is_peft_model, own_class_of


def export_pretrained(model: Any, owners: Iterable[object], weights: Path, folder: Path) -> None:
    """`owners` may hold a tokenizer or a processor, which then goes with the model."""
    try:
        if is_peft_model(model):
            model.save_pretrained(str(folder), state_dict=load_file(weights))
        else:
            _rebuilt(model, load_file(weights)).save_pretrained(folder)
    except Exception as error:
        if getattr(error, "errno", None) in DISK_IS_FULL:
            raise
        # Nobody has asked for this export, so it must not fail a run that has its weights.
        for path in folder.iterdir():
            delete(path)
        warn(
            f"there is no export for from_pretrained, as {own_class_of(model).__name__}'s config "
            f"does not describe this model ({' '.join(str(error).split())[:300]}). The weights "
            "are in model.safetensors. For a format of your own, override `export`."
        )
        return
    for owner in owners:
        for name in ("tokenizer", "processor"):
            if hasattr(held := getattr(owner, name, None), "save_pretrained"):
                held.save_pretrained(folder)  # type: ignore[union-attr]


def _rebuilt(model: Any, weights: dict[str, torch.Tensor]) -> Any:
    """As `from_pretrained` will build it, which would leave a weight that does not fit random."""
    with empty_parameters():
        rebuilt = own_class_of(model)(copy.deepcopy(model.config))
    names_by_parameter: dict[int, list[str]] = {}
    for name, parameter in rebuilt.named_parameters(remove_duplicate=False):
        names_by_parameter.setdefault(id(parameter), []).append(name)
    rebuilt.load_state_dict(weights, assign=True)
    for first, *others in names_by_parameter.values():
        if not all(torch.equal(weights[first], weights[name]) for name in others):
            raise ValueError(f"it ties {first} to {others[0]}, but their weights differ")
    rebuilt.tie_weights()
    if rebuilt.can_generate():
        rebuilt.generation_config = copy.deepcopy(model.generation_config)
    return rebuilt
