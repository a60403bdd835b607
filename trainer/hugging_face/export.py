"""The export of a trainer that defines none: a folder for `from_pretrained`."""

import copy
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..model.shards import empty_parameters
from .models import is_peft_model, own_class_of, transformers_model_in


def export_pretrained(model: Any, owners: Iterable[object], weights: Path, folder: Path) -> None:
    """`owners` may hold a tokenizer or a processor, which then goes with the model."""
    if is_peft_model(model):
        model.save_pretrained(str(folder), state_dict=load_file(weights))
    else:
        _rebuilt(model, load_file(weights)).save_pretrained(folder)
    for owner in owners:
        for name in ("tokenizer", "processor"):
            held: Any = getattr(owner, name, None)
            if hasattr(held, "save_pretrained"):
                held.save_pretrained(folder)


def probe_pretrained(model: Any, device: torch.device) -> torch.Tensor | None:
    """The outputs for a few tokens. None for a model that takes anything else."""
    base = transformers_model_in(model)
    parameters = inspect.signature(own_class_of(base).forward).parameters
    takes_tokens_alone = base.main_input_name == "input_ids" and "pixel_values" not in parameters
    if not takes_tokens_alone or "MultipleChoice" in type(base).__name__:
        return None
    text = base.config.get_text_config()
    # Some classifiers read the place of the token that ends a text.
    last = text.eos_token_id if isinstance(getattr(text, "eos_token_id", None), int) else 8
    tokens = torch.tensor([[5, 7, 6, 9, last]], device=device) % text.vocab_size
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if base.config.is_encoder_decoder and "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = tokens
    return model(**inputs)[0]


def load_pretrained(model: Any, folder: Path) -> Any:
    """The export of `model`. None for an adapter whose base is not published anywhere."""
    base = transformers_model_in(model)
    if not is_peft_model(model):
        return own_class_of(base).from_pretrained(folder, use_safetensors=True).float()
    if not base.name_or_path:
        return None
    from peft import PeftModel

    published = own_class_of(base).from_pretrained(
        base.name_or_path,
        config=copy.deepcopy(base.config),
        ignore_mismatched_sizes=True,
        use_safetensors=True,
    )
    return PeftModel.from_pretrained(published.float(), str(folder), torch_device="cpu")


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
