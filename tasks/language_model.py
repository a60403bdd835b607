"""What pre-training and fine-tuning share: the loss, generating, and splitting the model."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import torch

from networks.attention import PADDED, PADDING_FREE, use_attention
from networks.causal_lm import (
    LLAMA_FAMILY,
    TENSOR_STYLES,
    Batch,
    attention_span,
    balances_experts,
    has_plain_output_layer,
    logits_and_router_loss,
    losses_and_router_loss,
    numbers_of,
    router_loss_weight,
    split_into_layers,
    split_of_linear_layers,
    target_logits,
)
from networks.decoder import Decoder
from networks.lean import token_cross_entropy
from networks.output_loss import LogitTransform, OutputLoss, chunk_losses, z_losses
from networks.token_batch import as_token_batch, by_position, on_host, present_targets
from trainer import (
    Callback,
    PipelineLayer,
    SequenceSplit,
    TrainerError,
    compiled,
    notice,
    require_at_least,
    setting,
)
from trainer.data.seeding import derive_seed

from . import generation, probes
from .causal_model import CausalModel
from .file_task import FileTask
from .generation import Prompt, TextGenerator
from .hugging_face import PROBE_TEXT, HuggingFaceConfig, ModelFiles
from .inspection import InspectionFlags, callbacks_for
from .lora import with_adapters_split

LARGE_VOCABULARY = 10_000


@dataclass
class LanguageModelConfig(InspectionFlags, HuggingFaceConfig):
    max_new_tokens: int = 256
    """The most that `--mode predict` generates for a prompt."""
    temperature: float = 0.0
    """0: take the likeliest token. Above 0: sample, with numbers that follow from `seed`."""
    generation_options: dict[str, Any] = field(default_factory=dict)
    """More of Hugging Face's GenerationConfig, such as '{top_p: 0.9}'."""

    z_loss: float = setting(0.0, kw_only=True)
    """The weight of a training loss that keeps the logits small, such as 1e-4."""

    max_grad_norm: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "max_new_tokens")
        require_at_least(self, 0, "temperature z_loss")


class LanguageModel(FileTask):
    auto_class_name = "AutoModelForCausalLM"
    sums_token_losses = True
    """Whether `combine_losses` takes their `sum()`, which the chunked loss does fastest."""
    probed_model: Any = None
    unshared_probe = False
    logit_transform: LogitTransform | None = LogitTransform()
    """What that model does after its output layer. None: something else."""

    text_tokenizer: Any = None
    """One of utils.data.tokenizers, for bits per byte and for scoring texts."""

    @cached_property
    def model_files(self) -> ModelFiles:
        return ModelFiles.of(self.base_model_name, self.config, self.saved_task_folder)

    @property
    def base_model_name(self) -> str:
        """Where the config and the weights come from."""
        return self.config.pretrained_model

    @property
    def text_generator(self) -> TextGenerator:
        return TextGenerator(
            max_new_tokens=self.config.max_new_tokens,
            temperature=self.config.temperature,
            options=self.config.generation_options,
            stop_tokens=self.stop_tokens(),
            tokenizer=self.stop_string_tokenizer(),
            device=self.device,
            has_other_ranks=self.world.size > 1,
        )

    def longest_input(self) -> int:
        """The most tokens that the model is given at once when it scores a text."""
        raise TrainerError(f"{type(self).__name__} must define longest_input for this.")

    @abstractmethod
    def decode(self, tokens: list[int]) -> str: ...

    def training_step(self, model: Any, batch: Batch) -> Any:
        if self.overrides_with_logits("pipeline_loss"):
            logits, router_loss = logits_and_router_loss(model, batch)
            result = self.pipeline_loss(logits, batch)
        else:
            losses, router_loss = self.target_losses(model, batch, z_loss=self.config.z_loss)
            result = self.combine_losses(losses, batch)
        if router_loss is None:
            return result
        scalars = result if isinstance(result, dict) else {"loss": result}
        return {**scalars, "loss": scalars["loss"] + router_loss, "router_loss": router_loss}

    def has_per_micro_batch_loss(self) -> bool:
        """A router's balancing loss compares the tokens of a micro-batch with each other."""
        has_router_loss = not isinstance(self.model, Decoder) and balances_experts(
            self.model.config
        )
        return has_router_loss or super().has_per_micro_batch_loss()

    def combine_losses(self, losses: torch.Tensor, batch: Batch) -> Any:
        """From each target's loss to what `training_step` returns."""
        return losses.sum() / len(losses)

    def pipeline_loss(self, output: torch.Tensor, batch: Batch) -> Any:
        losses = self.losses_from_logits(output, batch, z_loss=self.config.z_loss)
        return self.combine_losses(losses, batch)

    def losses_from_logits(
        self, logits: torch.Tensor, batch: Batch, temperature: float = 1.0, z_loss: float = 0.0
    ) -> torch.Tensor:
        if temperature != 1:
            logits = logits.float() / temperature
        losses = self.token_losses(logits, batch)
        return losses + z_loss * z_losses(logits) if z_loss else losses

    def token_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return token_cross_entropy(logits, present_targets(batch["targets"]))

    def target_losses(
        self, model: Any, batch: Batch, temperature: float = 1.0, z_loss: float = 0.0
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Each target's loss, and the router's. Where that is possible, without whole logits."""
        is_as_probed = model is self.probed_model and numbers_of(model) == self.probed_numbers
        is_known = type(model) is Decoder or is_as_probed
        is_known = is_known and not self.overrides_with_logits("token_losses")
        if is_known and (loss := self.output_loss()) and has_plain_output_layer(model):
            loss = replace(loss, transform=loss.transform.at(temperature), z_loss=z_loss)
            return losses_and_router_loss(model, batch, loss)
        logits, router_loss = logits_and_router_loss(model, batch)
        if logits.shape[-1] >= LARGE_VOCABULARY:
            notice(
                "the logits are held whole, which takes much memory. The loss runs in "
                "chunks only after a plain linear output layer, with the model's config as it was "
                "loaded (see --model_config), and without a token_losses of your own.",
                once=True,
            )
        return self.losses_from_logits(logits, batch, temperature, z_loss), router_loss

    def overrides_with_logits(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(LanguageModel, name)

    def output_loss(self) -> OutputLoss | None:
        if self.unshared_probe:
            self.unshared_probe = False
            shards = self.parameter_shards.values()
            # Then only rank 0 had weights to probe, and all ranks call the model together.
            if not all(shard.is_whole_in_model and shard.is_on_every_rank for shard in shards):
                self.logit_transform = self.world.on_main(lambda: self.logit_transform)
        if self.logit_transform is None:
            return None
        return OutputLoss(self.logit_transform, self.sums_token_losses, self.compiled_losses)

    @cached_property
    def compiled_losses(self) -> Any:
        return compiled(chunk_losses, self.config, dynamic=True)

    def eval_step(self, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        targets = batch["targets"]
        losses = by_position(self.target_losses(model, batch)[0].double(), targets)
        outputs = {"total": losses.sum(1), "tokens": (targets >= 0).sum(1)}
        if self.text_tokenizer:
            rows = (row[row >= 0].tolist() for row in on_host(targets))
            outputs["bytes"] = torch.tensor([sum(map(self.bytes_of, row)) for row in rows])
        return outputs

    @cached_property
    def bytes_of(self) -> Callable[[int], int]:
        return cache(self.text_tokenizer.bytes_of)

    def compute_metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        loss = outputs["total"].sum() / outputs["tokens"].sum()
        metrics = {"loss": loss.item(), "perplexity": loss.exp().item()}
        if "bytes" in outputs and (count := outputs["bytes"].sum().item()):
            metrics["bits_per_byte"] = outputs["total"].sum().item() / math.log(2) / count
        return metrics

    def build_callbacks(self) -> list[Callback]:
        return [*super().build_callbacks(), *callbacks_for(self)]

    def run_evaluation(self) -> dict[str, float]:
        metrics = super().run_evaluation()
        if self.config.mode == "eval":  # only a training has callbacks that the trainer calls
            for callback in callbacks_for(self):
                callback.on_start(self)
                callback.on_evaluate(self, metrics)
        return metrics

    def flops_per_token(self, model: Any) -> float:
        """Two per weight forward, and two more each for the inputs' and the weights' gradients."""
        total = 0
        for name, shard in self.parameter_shards.items():
            count = math.prod(shard.shape)
            if name.endswith(".packed"):  # It holds a weight in 4 bits.
                layer = model.get_submodule(name.removesuffix(".packed"))
                count = layer.in_features * layer.out_features
            total += count * (6 if shard.parameter.requires_grad else 4)
        return total

    def sample_text(self, batch: Batch) -> str:
        """A pair of preferences has two rows. An input lacks only its last target."""
        texts = []
        for inputs, targets in zip(batch["input_ids"], batch["targets"], strict=True):
            end = max((targets >= 0).nonzero().flatten().tolist(), default=len(inputs) - 1) + 1
            tokens = [*inputs[:end].tolist(), *targets[end - 1 : end].tolist()]
            texts.append(self.decode([token for token in tokens if token >= 0]))
        return "\n\n".join(texts)

    # Generating

    def build_collator(self) -> Any:
        if self.config.mode == "predict":
            return list
        return partial(as_token_batch, self.build_training_collator())

    @abstractmethod
    def build_training_collator(self) -> Any: ...

    def predict_step(self, model: Any, batch: list[dict[str, Any]]) -> dict[str, list[Any]]:
        """Each sample has "tokens" to continue, and other fields to copy into predictions.csv."""
        # Each answer has random numbers of its own, which no batch size can change.
        seeds = [derive_seed(self.config.seed, "answer", *_place_of(sample)) for sample in batch]
        prompts = [
            Prompt(sample["tokens"], seed) for sample, seed in zip(batch, seeds, strict=True)
        ]
        generated = self.answer(model, batch, prompts)
        names = [name for name in batch[0] if name not in ("tokens", "pictures")]
        copied = {name: [sample[name] for sample in batch] for name in names}
        return {**copied, "prediction": [self.decode(tokens) for tokens in generated]}

    def answer(self, model: Any, samples: list[dict[str, Any]], prompts: list[Prompt]) -> Any:
        """A task whose samples give the model more than their tokens overrides this."""
        return self.generate(model, list(prompts))

    def generate(self, model: Any, prompts: list[list[int]]) -> list[list[int]]:
        return self.text_generator.generate(model, prompts)

    def stop_tokens(self) -> list[int]:
        """The tokens that end a generated text, besides the model's own."""
        return []

    def stop_string_tokenizer(self) -> Any:
        """The Hugging Face tokenizer, if there is one, which `stop_strings` needs."""
        return None

    # A Hugging Face model

    def build_pretrained(self, pretrained: CausalModel, with_weights: bool) -> Any:
        """Load and adapt the model, and probe that it works as the task assumes."""
        config = self.config
        self.check_can_split()
        generation.check_options(config)
        model = pretrained.build(
            self.run_files, self.world.size, self.needs_initial_weights, with_weights
        )
        model = self.adapt(model)
        if self.world.is_main and config.mode == "train":
            probes.check_training(model, is_packed=getattr(config, "packing", False))
            _report_router_loss(model)
        elif self.world.is_main and config.mode == "predict":
            probes.check_generation(model, config)
            self.text_generator.report_inherited(model.generation_config)
        if config.mode != "predict":
            self.prepare_for_speed(model)
        return model

    def export_probe(self, model: Any, device: torch.device) -> torch.Tensor | None:
        if not self.config.pretrained_model:
            return None
        text = "".join([*getattr(self.config, "added_tokens", ()), PROBE_TEXT])
        known = [token for token in self.text_tokenizer.encode([text])[0] if token >= 0]
        tokens = torch.tensor([[0, *known][: self.longest_input()]], device=device).long()
        return target_logits(model, {"input_ids": tokens, "targets": tokens})

    def adapt(self, model: Any) -> Any:
        """Change the model that was loaded, before it is probed."""
        return model

    def prepare_for_speed(self, model: Any) -> None:
        self.probed_model, self.probed_numbers, self.unshared_probe = model, numbers_of(model), True
        if self.needs_initial_weights:
            self.logit_transform = probes.find_logit_transform(model)
        described = model.config.get_text_config()
        is_plain = described.model_type in LLAMA_FAMILY and not attention_span(described)
        if self.config.context_parallel > 1:
            self.leave_out_padding(model, "--context_parallel", probes.WITHOUT_CONTEXT_PARALLEL)
            if self.world.is_main:
                probes.check_sequence_split(model, self.longest_input())
        elif getattr(self.config, "padding_free", False):
            self.leave_out_padding(model, "--padding_free", probes.INSTEAD_OF_PACKING)
        elif is_plain and described._attn_implementation == "sdpa":
            use_attention(model, PADDED)

    def leave_out_padding(self, model: Any, flag: str, advice: str) -> None:
        config, described = self.config, model.config.get_text_config()
        span, attention = attention_span(described), described._attn_implementation
        problems = {
            f"it uses {attention} attention, and not sdpa": attention != "sdpa",
            f"it attends to only {span} tokens, which is fewer than a sequence may have": (
                span and span < self.longest_input()
            ),
            "its router's balancing loss is on": balances_experts(described),
            "a pipeline sends padded rows between its stages": config.pipeline_parallel > 1,
        }
        refusal = f"{flag} does not work with this {described.model_type} model"
        if problem := next((message for message, found in problems.items() if found), None):
            raise TrainerError(f"{refusal}: {problem}. {advice}")
        if self.world.is_main:
            probes.check_padding_free(model, refusal, advice)
        use_attention(model, PADDING_FREE)

    def check_fits(self, tokens: int, flag: str) -> None:
        described = self.model_files.config.get_text_config()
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
        kind = self.model_files.config.model_type
        styles = set((self.model_files.config.base_model_tp_plan or {}).values())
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
        return with_adapters_split(split_of_linear_layers(model), model)

    def split_sequences(self, model: Any, split: SequenceSplit) -> None:
        if isinstance(model, Decoder) or self.config.mode != "predict":
            model.sequence_split = split

    def pipeline_layers(self, model: Any) -> list[PipelineLayer]:
        return [PipelineLayer(function, *modules) for function, modules in split_into_layers(model)]


def _place_of(sample: dict[str, Any]) -> tuple[str, str]:
    """Its row too, so that a prompt which is given twice gets two answers."""
    return str(sample.get("row")), str(list(map(int, sample["tokens"])))


def _report_router_loss(model: Any) -> None:
    if not (weight := router_loss_weight(model)):
        return
    if balances_experts(model.config):
        notice(
            f"the router's balancing loss is added, times {weight}. It is taken over "
            "each micro-batch, so the update depends on their size, but not on the ranks."
        )
    else:
        notice(
            "the model's config leaves the router's balancing loss off. To add it: "
            "--model_config '{output_router_logits: true}'"
        )
