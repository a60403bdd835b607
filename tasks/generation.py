"""Generate text: with a model's own settings, under those of the flags."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from networks.causal_lm import balances_experts
from networks.decoder import Decoder
from trainer import TrainerError, notice
from utils.data.ragged import pad

if TYPE_CHECKING:
    from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase

FOR_SAMPLING = {"top_p", "top_k", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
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

    from .row_rules import sampling_rules

    known = [name for name in GenerationConfig().to_dict() if not name.startswith("_")]
    for name in config.generation_options:
        if name in _SET_BY_FLAGS:
            raise TrainerError(f"--generation_options cannot set {name}. {_SET_BY_FLAGS[name]}")
        if name not in known:
            raise TrainerError(f"--generation_options has {name}. There are: {', '.join(known)}.")
        if name in FOR_SAMPLING and config.mode == "predict" and not config.temperature:
            raise TrainerError(
                f"{name} has no effect without sampling. Set --temperature above 0, or "
                "--generation_options '{}'."
            )
    try:
        sampling_rules(config.generation_options)
    except (ValueError, TypeError) as error:
        raise TrainerError(f"--generation_options: {error}") from None


class Prompt(list[int]):
    """Tokens to continue, with the seed of the answer that is sampled for them."""

    def __init__(self, tokens: list[int], seed: int) -> None:
        super().__init__(tokens)
        self.seed = seed


def seed_of(prompt: list[int]) -> int:
    """A plain list gets its seed from the global generator."""
    return prompt.seed if isinstance(prompt, Prompt) else int(torch.randint(2**62, ()))


@dataclass(frozen=True, kw_only=True)
class TextGenerator:
    """Continues prompts. For other settings than the flags', use `dataclasses.replace`."""

    max_new_tokens: int
    temperature: float
    options: dict[str, Any]
    """More of Hugging Face's GenerationConfig."""
    stop_tokens: list[int]
    """The task's. A Hugging Face model adds its own."""
    tokenizer: "PreTrainedTokenizerBase | None"
    """The option `stop_strings` needs it."""
    device: torch.device
    has_other_ranks: bool
    """If so, a rank that has finished keeps calling the model, as a sharded one needs them all."""
    model_inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    """What goes with the prompts, such as their pictures."""

    def generate(self, model: Any, prompts: list[list[int]]) -> list[list[int]]:
        """The tokens that follow each prompt, up to the first stop token and without it."""
        stops, rows = self.stop_tokens_of(model), self.continuations(model, prompts)
        return [list(itertools.takewhile(lambda token: token not in stops, row)) for row in rows]

    def continuations(self, model: Any, prompts: list[list[int]]) -> list[list[int]]:
        """With their stop tokens, which anything may follow."""
        if not isinstance(model, Decoder):
            settings = self._settings(self.stop_tokens_of(model))
            return self._continue_prompts(model, prompts, settings)
        if self.options:
            raise TrainerError("--generation_options is for a --pretrained_model. Drop it.")
        generators = self._generators_for(prompts)
        return model.generate(prompts, self.max_new_tokens, self.temperature, generators)

    def stop_tokens_of(self, model: Any) -> list[int]:
        if isinstance(model, Decoder):
            return self.stop_tokens
        return all_stop_tokens(model.generation_config, model.config, self.stop_tokens)

    def report_inherited(self, own: "GenerationConfig") -> None:
        """Say which of the model's own settings change what is generated."""
        given = {*self._settings([]), *_SET_BY_FLAGS}
        idle = {"transformers_version", "use_cache", "cache_implementation", "bos_token_id"}
        if not self.temperature:
            idle |= FOR_SAMPLING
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

    def _generators_for(self, prompts: list[list[int]]) -> list[torch.Generator]:
        if not self.temperature:
            return []
        return [torch.Generator(self.device).manual_seed(seed_of(each)) for each in prompts]

    def _settings(self, stops: list[int]) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "max_new_tokens": self.max_new_tokens,
            "do_sample": self.temperature > 0,
            "num_return_sequences": 1,
            "eos_token_id": stops or None,
            "pad_token_id": stops[0] if stops else 0,
        }
        if self.temperature > 0:
            settings |= {"temperature": self.temperature, "top_k": 0, "top_p": 1.0}
        return settings | self.options

    def _continue_prompts(
        self, model: Any, prompts: list[list[int]], settings: dict[str, Any]
    ) -> list[list[int]]:
        from .row_rules import rules_by_row

        options = {"synced_gpus": self.has_other_ranks, "tokenizer": self.tokenizer}
        options |= {name: each.to(self.device) for name, each in self.model_inputs.items()}
        try:
            in_effect = model.generation_config.to_diff_dict() | settings
            stand_ins, rules = rules_by_row(in_effect, prompts, self._generators_for(prompts))
            tokens = call_generate(
                model, prompts, settings | stand_ins, self.device, logits_processor=rules, **options
            )
        except (ValueError, TypeError) as error:
            raise TrainerError(f"The model cannot generate with {settings}: {error}") from None
        return tokens[:, max(map(len, prompts)) :].tolist()


def all_stop_tokens(
    settings: "GenerationConfig | None", model_config: "PretrainedConfig", of_task: list[int]
) -> list[int]:
    """The model's own, from the first of its configs that names any, and then the task's."""
    owners = (settings, model_config, model_config.get_text_config())
    named = (getattr(owner, "eos_token_id", None) for owner in owners)
    own: int | list[int] = next((tokens for tokens in named if tokens is not None), [])
    listed = [own] if isinstance(own, int) else own
    return list(dict.fromkeys([*listed, *of_task]))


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
