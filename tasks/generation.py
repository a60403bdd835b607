"""Generate with a Hugging Face model: its own settings, under those of the flags."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from networks.causal_lm import balances_experts
from trainer import TrainerError, notice
from utils.data.ragged import pad

_FOR_SAMPLING = {"top_p", "top_k", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
_SET_BY_FLAGS = {
    **dict.fromkeys(("max_new_tokens", "max_length"), "Use --max_new_tokens."),
    **dict.fromkeys(("temperature", "do_sample"), "Use --temperature."),
    **dict.fromkeys(
        ("num_return_sequences", "return_dict_in_generate"), "A prompt gets one text as its answer."
    ),
    "eos_token_id": "Set it in the model's generation_config.json.",
}


def check_options(config: Any) -> None:
    from transformers import GenerationConfig

    known = [name for name in GenerationConfig().to_dict() if not name.startswith("_")]
    for name in config.generation_options:
        if name in _SET_BY_FLAGS:
            raise TrainerError(f"--generation_options cannot set {name}. {_SET_BY_FLAGS[name]}")
        if name not in known:
            raise TrainerError(f"--generation_options has {name}. There are: {', '.join(known)}.")
        if name in _FOR_SAMPLING and config.mode == "predict" and not config.temperature:
            raise TrainerError(f"{name} has no effect without sampling. Set --temperature above 0.")


def settings_from_flags(config: Any, stops: list[int]) -> dict[str, Any]:
    sampling = {"temperature": config.temperature, "top_k": 0, "top_p": 1.0}
    return {
        "max_new_tokens": config.max_new_tokens,
        "do_sample": config.temperature > 0,
        "num_return_sequences": 1,
        "eos_token_id": stops or None,
        "pad_token_id": stops[0] if stops else 0,
        **(sampling if config.temperature > 0 else {}),
        **config.generation_options,
    }


def continue_prompts(
    model: Any,
    prompts: list[list[int]],
    settings: dict[str, Any],
    device: torch.device,
    is_shared: bool,
    tokenizer: Any = None,
) -> list[list[int]]:
    """`is_shared`: a rank that has finished keeps calling the model, for the others' sake."""
    try:
        tokens = call_generate(
            model, prompts, settings, device, synced_gpus=is_shared, tokenizer=tokenizer
        )
    except (ValueError, TypeError) as error:
        raise TrainerError(f"The model cannot generate with {settings}: {error}") from None
    return tokens[:, max(map(len, prompts)) :].tolist()


def call_generate(
    model: Any, prompts: list[list[int]], settings: dict[str, Any], device: Any, **options: Any
) -> Any:
    from transformers import GenerationConfig

    arrays = [np.asarray(prompt) for prompt in prompts]
    if balances_experts(model.config):  # that loss cannot be taken one token at a time
        options["output_router_logits"] = False
    return model.generate(
        input_ids=pad(arrays, 0, left=True).to(device),
        attention_mask=pad([np.ones_like(array) for array in arrays], 0, left=True).to(device),
        generation_config=GenerationConfig(**settings),
        **options,
    )


def report_inherited(own: Any, config: Any) -> None:
    """Say which of the model's own settings change what is generated."""
    given = {*settings_from_flags(config, []), *_SET_BY_FLAGS}
    idle = {"transformers_version", "use_cache", "cache_implementation", "bos_token_id"}
    idle |= set() if config.temperature else _FOR_SAMPLING
    inherited = [
        f"{name} {value}"
        for name, value in own.to_diff_dict().items()
        if name not in given | idle and not name.startswith(("_", "output_"))
    ]
    if inherited:
        notice(
            f"the model's generation_config.json sets {', '.join(inherited)}. "
            "--generation_options overrides each."
        )


def adds_nothing(settings: Any, model_config: Any) -> bool:
    """Whether a generation_config.json only repeats the model's config.json."""
    if settings is None:
        return True
    found, derived = (
        {k: v for k, v in each.to_diff_dict().items() if k[0] != "_" and "version" not in k}
        for each in (settings, type(settings).from_model_config(model_config))
    )
    return found.items() <= derived.items()


def save(settings: Any, folder: Path) -> None:
    """`save_pretrained` would refuse many published files, as for a top_p without do_sample."""
    settings.to_json_file(folder / "generation_config.json")
