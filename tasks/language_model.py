"""What pre-training and fine-tuning share: the loss, generating, and splitting the model."""

import itertools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from networks.causal_lm import (
    LLAMA_FAMILY,
    Batch,
    split_into_layers,
    split_of_linear_layers,
    target_logits,
)
from networks.decoder import Decoder
from networks.lean import token_cross_entropy
from trainer import PipelineLayer, TrainerError, require_at_least
from utils.data.ragged import pad

from .hugging_face import HuggingFaceConfig, HuggingFaceTask


@dataclass
class LanguageModelConfig(HuggingFaceConfig):
    max_new_tokens: int = 256
    """The most that `--mode predict` generates for a prompt."""
    temperature: float = 0.0
    """0: take the likeliest token. Above 0: sample, with numbers that follow from `seed`."""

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
        return self.pipeline_loss(target_logits(model, batch), batch)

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
            generated = model.generate(prompts, config.max_new_tokens, config.temperature)
        else:
            from transformers import GenerationConfig

            arrays = [np.asarray(prompt) for prompt in prompts]
            input_ids = pad(arrays, 0, left=True).to(self.device)
            sampling = {"temperature": config.temperature, "top_k": 0, "top_p": 1.0}
            settings = GenerationConfig(
                max_new_tokens=config.max_new_tokens,
                do_sample=config.temperature > 0,
                eos_token_id=stops or None,
                pad_token_id=stops[0] if stops else 0,
                **(sampling if config.temperature > 0 else {}),
            )
            generated = model.generate(
                input_ids=input_ids,
                attention_mask=pad([np.ones_like(array) for array in arrays], 0, left=True).to(
                    self.device
                ),
                generation_config=settings,
                # A rank that has finished keeps calling the model, whose weights the others need.
                synced_gpus=self.world.size > 1,
            )[:, input_ids.shape[1] :].tolist()
        return [
            list(itertools.takewhile(lambda token: token not in stops, row)) for row in generated
        ]

    def stop_tokens(self, model: Any) -> list[int]:
        return []

    def check_fits(self, tokens: int, flag: str) -> None:
        described = self.model_config
        positions = getattr(described, "max_position_embeddings", None) or math.inf
        if tokens > positions:
            raise TrainerError(f"The model takes {positions} tokens, not {tokens}. Lower {flag}.")
        window = getattr(described, "sliding_window", None) or math.inf
        needs_own_mask = self.config.pipeline_parallel > 1 or getattr(self.config, "packing", False)
        if needs_own_mask and tokens > window:
            raise TrainerError(
                f"Packing and pipelines do not apply the model's sliding window of {window} "
                f"tokens. Lower {flag} to that."
            )

    # Splitting the model

    def build_pretrained(self, tokenizer: Any, with_weights: bool = True, **changes: Any) -> Any:
        kind = self.model_config.model_type
        styles = set((self.model_config.base_model_tp_plan or {}).values())
        can_split = {
            "pipeline_parallel": kind in LLAMA_FAMILY,
            "tensor_parallel": styles == {"colwise", "rowwise"},
        }
        for flag, is_possible in can_split.items():
            if getattr(self.config, flag) > 1 and not is_possible:
                raise TrainerError(
                    f"There is no plan to split a {kind} model this way, as there is for "
                    f"{', '.join(LLAMA_FAMILY)}. The nearest layout that works is --{flag} 1."
                )
        return super().build_pretrained(tokenizer, with_weights, **changes)

    def tensor_parallel_plan(self, model: Any) -> dict[str, str]:
        return split_of_linear_layers(model)

    def pipeline_layers(self, model: Any) -> list[PipelineLayer]:
        return [PipelineLayer(function, *modules) for function, modules in split_into_layers(model)]
