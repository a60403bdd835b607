"""What pre-training and fine-tuning share: the loss, generating, and splitting the model."""

import copy
import itertools
import math
from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from networks.causal_lm import (
    LLAMA_FAMILY,
    TENSOR_STYLES,
    WRONG_TENSOR_PLANS,
    Batch,
    balances_experts,
    logits_and_router_loss,
    router_loss_weight,
    split_into_layers,
    split_of_linear_layers,
    target_logits,
)
from networks.decoder import Decoder
from networks.lean import token_cross_entropy
from trainer import PipelineLayer, TrainerError, notify, require_at_least
from utils.pretrained import load_generation_config

from . import generation, probes
from .hugging_face import HuggingFaceConfig, HuggingFaceTask


@dataclass
class LanguageModelConfig(HuggingFaceConfig):
    max_new_tokens: int = 256
    """The most that `--mode predict` generates for a prompt."""
    temperature: float = 0.0
    """0: take the likeliest token. Above 0: sample, with numbers that follow from `seed`."""
    generation_options: dict[str, Any] = field(default_factory=dict)
    """More of Hugging Face's GenerationConfig, such as '{top_p: 0.9}'."""

    max_grad_norm: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "max_new_tokens")
        require_at_least(self, 0, "temperature")


class LanguageModel(HuggingFaceTask):
    auto_class_name = "AutoModelForCausalLM"

    @abstractmethod
    def decode(self, tokens: list[int]) -> str: ...

    def training_step(self, model: Any, batch: Batch) -> Any:
        logits, router_loss = logits_and_router_loss(model, batch)
        result = self.pipeline_loss(logits, batch)
        if router_loss is None:
            return result
        scalars = result if isinstance(result, dict) else {"loss": result}
        return {**scalars, "loss": scalars["loss"] + router_loss, "router_loss": router_loss}

    def pipeline_loss(self, output: torch.Tensor, batch: Batch) -> Any:
        return self.token_losses(output, batch).mean()

    def token_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        targets = batch["targets"]
        return token_cross_entropy(logits, targets[targets >= 0])

    def eval_step(self, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        has_target = batch["targets"] >= 0
        losses = torch.zeros_like(has_target, dtype=torch.float64)
        losses[has_target] = self.token_losses(target_logits(model, batch), batch).double()
        return {"total": losses.sum(1), "tokens": has_target.sum(1)}

    def compute_metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        loss = outputs["total"].sum() / outputs["tokens"].sum()
        return {"loss": loss.item(), "perplexity": loss.exp().item()}

    def flops_per_token(self, model: Any) -> float:
        """Two per weight forward, and two more each for the inputs' and the weights' gradients."""
        shards = self.parameter_shards.values()
        return sum(math.prod(s.shape) * (6 if s.parameter.requires_grad else 4) for s in shards)

    # Generating

    def build_collator(self) -> Any:
        return list if self.config.mode == "predict" else self.build_training_collator()

    @abstractmethod
    def build_training_collator(self) -> Any: ...

    def predict_step(self, model: Any, batch: list[dict[str, Any]]) -> dict[str, list[Any]]:
        """Each sample has "tokens" to continue, and other fields to copy into predictions.csv."""
        generated = self.generate(model, [sample["tokens"] for sample in batch])
        copied = {name: [sample[name] for sample in batch] for name in batch[0] if name != "tokens"}
        return {**copied, "prediction": [self.decode(tokens) for tokens in generated]}

    def generate(self, model: Any, prompts: list[list[int]]) -> list[list[int]]:
        config, stops = self.config, self.stop_tokens(model)
        if isinstance(model, Decoder):
            if config.generation_options:
                raise TrainerError("--generation_options is for a --pretrained_model. Drop it.")
            generated = model.generate(prompts, config.max_new_tokens, config.temperature)
        else:
            stops = self.all_stop_tokens(model)
            settings = generation.settings_from_flags(config, stops)
            generated = generation.continue_prompts(
                model,
                prompts,
                settings,
                self.device,
                is_shared=self.world.size > 1,
                tokenizer=self.stop_string_tokenizer(),
            )
        return [
            list(itertools.takewhile(lambda token: token not in stops, row)) for row in generated
        ]

    def stop_tokens(self, model: Any) -> list[int]:
        return []

    def stop_string_tokenizer(self) -> Any:
        """The Hugging Face tokenizer, if there is one, which `stop_strings` needs."""
        return None

    def all_stop_tokens(self, model: Any) -> list[int]:
        """The model's own, and then the task's."""
        owners = (self.generation_config, model.config, model.config.get_text_config())
        named = (getattr(owner, "eos_token_id", None) for owner in owners)
        own = next((tokens for tokens in named if tokens is not None), None)
        listed = [own] if isinstance(own, int) else own or []
        return list(dict.fromkeys([*listed, *self.stop_tokens(model)]))

    @cached_property
    def generation_config(self) -> Any:
        """Read by every rank, and not only by those that load the weights. It may be None."""
        if "vocab_size" in self.config_changes:  # its tokens are another tokenizer's
            return None
        if kept := self.kept("model_config"):
            return load_generation_config(kept)
        names = dict.fromkeys([self.config.pretrained_model, self.base_model_name])
        found = next(filter(None, map(load_generation_config, names)), None)
        return None if generation.adds_nothing(found, self.model_config) else found

    # A Hugging Face model

    def build_pretrained(self, tokenizer: Any, with_weights: bool = True, **changes: Any) -> Any:
        self.check_can_split()
        self.config_changes = changes
        generation.check_options(self.config)
        model = self.adapt(super().build_pretrained(tokenizer, with_weights, **changes))
        if self.world.is_main and self.config.mode == "train":
            probes.check_training(model, is_packed=getattr(self.config, "packing", False))
            self.report_router_loss(model)
        elif self.world.is_main and self.config.mode == "predict":
            probes.check_generation(model, self.config)
            generation.report_inherited(model.generation_config, self.config)
        return model

    def adapt(self, model: Any) -> Any:
        """Change the model that was loaded, before it is probed."""
        return model

    def new_pretrained(self, tokenizer: Any, with_weights: bool) -> Any:
        model = super().new_pretrained(tokenizer, with_weights)
        model.generation_config = self.final_generation_config(model)
        return model

    def final_generation_config(self, model: Any) -> Any:
        from transformers import GenerationConfig

        settings = copy.deepcopy(self.generation_config)
        settings = settings or GenerationConfig.from_model_config(model.config)
        if stops := self.all_stop_tokens(model):
            settings.eos_token_id = stops if len(stops) > 1 else stops[0]
        settings._from_model_config = False  # or loading would make it anew from config.json
        return settings

    def save_model_config(self, folder: Path) -> None:
        super().save_model_config(folder)
        if self.generation_config:
            generation.save(self.generation_config, folder)

    def save_whole_model(self, model: Any, folder: Path) -> None:
        settings, model.generation_config = model.generation_config, type(model.generation_config)()
        super().save_whole_model(model, folder)
        generation.save(settings, folder)

    def report_router_loss(self, model: Any) -> None:
        if not (weight := router_loss_weight(model)):
            return
        if balances_experts(model.config):
            notify(
                f"Notice: the router's balancing loss is added, times {weight}. It is taken over "
                "each micro-batch, so the update depends on their size, but not on the ranks."
            )
        else:
            notify(
                "Notice: the model's config leaves the router's balancing loss off. To add it: "
                "--model_config '{output_router_logits: true}'"
            )

    def check_fits(self, tokens: int, flag: str) -> None:
        described = self.model_config.get_text_config()
        positions = getattr(described, "max_position_embeddings", None) or math.inf
        if 0 < positions < tokens:
            raise TrainerError(f"The model takes {positions} tokens, not {tokens}. Lower {flag}.")
        window = getattr(described, "sliding_window", None)
        if self.config.pipeline_parallel > 1 and window and tokens > window:
            raise TrainerError(
                f"A pipeline does not apply the model's sliding window of {window} tokens. "
                f"Lower {flag} to that."
            )

    # Splitting the model

    def check_can_split(self) -> None:
        kind = self.model_config.model_type
        if self.config.tensor_parallel > 1 and kind in WRONG_TENSOR_PLANS:
            raise TrainerError(
                f"Splitting a {kind} model by its own plan changes its update. The nearest layout "
                "that works is --tensor_parallel 1."
            )
        styles = set((self.model_config.base_model_tp_plan or {}).values())
        can_split = {
            "pipeline_parallel": kind in LLAMA_FAMILY,
            "tensor_parallel": {"colwise", "rowwise"} <= styles <= TENSOR_STYLES.keys(),
        }
        for flag, is_possible in can_split.items():
            if getattr(self.config, flag) > 1 and not is_possible:
                raise TrainerError(
                    f"There is no plan to split a {kind} model this way, as there is for "
                    f"{', '.join(LLAMA_FAMILY)}. The nearest layout that works is --{flag} 1."
                )

    def tensor_parallel_plan(self, model: Any) -> dict[str, str]:
        return split_of_linear_layers(model)

    def pipeline_layers(self, model: Any) -> list[PipelineLayer]:
        return [PipelineLayer(function, *modules) for function, modules in split_into_layers(model)]
