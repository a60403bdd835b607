"""Fine-tune a Hugging Face causal model on responses, whole or with LoRA."""

import re
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file
from torch import nn

from networks.causal_lm import Batch
from networks.lean import make_lora_lean
from trainer import TrainerError, empty_parameters, notify, require_at_least, require_extra
from trainer.config import SchedulerName
from utils.data.cache import cached, digest, file_digest
from utils.data.conversations import encode_example, encode_prompt, read_conversations
from utils.data.labelled_text import hold_out
from utils.data.mixture import IGNORED
from utils.data.options import DataError
from utils.data.packing import Examples, PadExamples
from utils.data.ragged import Ragged, describe_lengths
from utils.data.sources import content_key
from utils.data.tables import Table, read_table
from utils.data.tokenizers import fingerprint_of

from .language_model import LanguageModel, LanguageModelConfig


@dataclass
class FinetuneConfig(LanguageModelConfig):
    prompt_column: str | None = None
    """Unset: messages, or a column with a usual name, such as prompt, question or instruction."""
    response_column: str | None = None
    """Unset: a column with a usual name, such as response, answer or output."""
    chat_template: str | None = None
    """A Jinja file to use in place of the tokenizer's template, or none for plain text."""
    added_tokens: list[str] = field(default_factory=list)
    """New tokens. The embeddings grow to fit them, and are then trained under LoRA too."""
    max_length: int = 1024
    """Tokens to keep of each example."""
    packing: bool = False
    """Fill rows of `max_length` with several examples, which cannot see each other."""
    lora_rank: int = 0
    """Train adapters of this rank and freeze the rest. 0: train the whole model."""
    lora_alpha: float | None = None
    """LoRA's scale. Unset: twice the rank."""
    lora_dropout: float = 0.0
    """Dropout on the adapters' inputs."""
    lora_targets: list[str] = field(default_factory=list)
    """Names of the layers to adapt, such as q_proj. Unset: every linear layer but the output."""
    merge_lora: bool = False
    """Export a whole model with the adapters merged in, not the adapters alone."""

    eval_fraction: float = 0.05
    micro_batch_size: int | None = 2
    learning_rate: float = None  # type: ignore[assignment]
    """Unset: 5e-4 with LoRA, and 2e-5 without."""
    scheduler: SchedulerName = "cosine"
    warmup: float = 0.05
    log_every: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 0, "lora_rank lora_dropout")
        require_at_least(self, 2, "max_length")
        if self.learning_rate is None:
            self.learning_rate = 5e-4 if self.lora_rank else 2e-5
        if not self.lora_rank and (
            self.lora_alpha or self.lora_dropout or self.lora_targets or self.merge_lora
        ):
            raise TrainerError("The LoRA settings have no effect without a --lora_rank.")
        if self.lora_rank and self.tensor_parallel > 1:
            raise TrainerError(
                "A model's tensor-parallel plan does not cover LoRA's adapters. The nearest layout "
                "that works is --tensor_parallel 1, where FSDP shards the base."
            )


class Finetune(LanguageModel):
    config_class = FinetuneConfig

    @cached_property
    def tokenizer(self) -> Any:
        config = self.config
        if not config.pretrained_model:
            raise TrainerError("Fine-tuning needs a --pretrained_model.")
        tokenizer = self.load_tokenizer(config.pretrained_model)
        if tokenizer.eos_token is None:
            raise DataError(
                f"{config.pretrained_model} has no end-of-text token to end a response."
            )
        tokenizer.add_tokens(config.added_tokens)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # masks go by position
        if config.chat_template == "none":
            tokenizer.chat_template = None
        elif config.chat_template and not self.kept("tokenizer"):
            tokenizer.chat_template = Path(config.chat_template).read_text("utf-8-sig")
        return tokenizer

    # Data

    def prepare_data(self) -> None:
        if self.config.lora_rank:  # asked for now, and not after the model has been downloaded
            require_extra("hf", "peft")
        super().prepare_data()

    def read(self, split: str) -> Table:
        expected = [self.config.prompt_column, "prompt", "question", "instruction", "messages"]
        return read_table(self.source(split), self.config, expected)

    def prepare(self, split: str) -> tuple[Path, dict[str, Any]]:
        config, tokenizer = self.config, self.tokenizer
        if split == "predict":
            return Path(), {"report": self.read(split).notes}
        columns = (config.prompt_column, config.response_column)
        fraction = self.fraction_to_hold_out(split)

        def build(folder: Path) -> dict[str, Any]:
            table = self.read(split)
            row_is_held = hold_out(pd.Series(0, range(len(table.frame))), fraction)
            inputs, targets, is_held = [], [], []
            left_out: dict[str, list[str]] = {}
            for row, place, conversation in read_conversations(
                table, *columns, needs_response=True
            ):
                tokens, is_response = encode_example(tokenizer, conversation, place)
                wanted = np.where(is_response, tokens, IGNORED)[1 : config.max_length + 1]
                if (wanted == IGNORED).all():
                    cut_off = f"whose response begins after --max_length {config.max_length}"
                    left_out.setdefault(
                        cut_off if any(is_response) else "without a response", []
                    ).append(place)
                    continue
                wanted = wanted[: np.flatnonzero(wanted != IGNORED)[-1] + 1]
                inputs.append(tokens[: len(wanted)])
                targets.append(wanted)
                is_held.append(row_is_held[row])
            notes = [
                f"left out {len(v)} examples {k}, the first at {v[0]}" for k, v in left_out.items()
            ]
            if not inputs:
                raise DataError(f"No example has a response to learn: {'; '.join(notes)}.")
            lengths = Ragged.write(folder, "inputs", inputs)
            Ragged.write(folder, "targets", targets)
            np.save(folder / "is_held.npy", is_held)
            table.frame[row_is_held].to_json(
                folder / self.held_out_name, orient="records", lines=True
            )
            summary = f"{len(inputs)} examples" + (
                f", {sum(is_held)} of them held out" if fraction else ""
            )
            return {
                "report": [
                    summary,
                    describe_lengths(lengths, config.max_length),
                    *notes,
                    *table.notes,
                ]
            }

        key = [content_key(self.source(split), config), columns, fraction, config.max_length]
        return cached(config, "finetune", [key, fingerprint_of(tokenizer)], build)

    def build_dataset(self, split: str) -> Any:
        config = self.config
        if split == "predict":
            return self.read_prompts()
        if self.skips_split(split):
            return None
        folder = self.prepared_path(split)
        chosen = self.select_split_rows(split, np.load(folder / "is_held.npy"), folder)
        if self.is_held_out_split(split) and not len(chosen):
            notify("Notice: there are too few examples to hold any out, so none is evaluated.")
            return None
        capacity = config.max_length if config.packing else None
        fingerprint = digest(
            [file_digest(folder / name) for name in ("inputs.bin", "targets.bin")], capacity
        )
        examples = Examples(
            Ragged(folder, "inputs"), Ragged(folder, "targets"), chosen, capacity, fingerprint
        )
        self.check_fits(examples.lengths.max(initial=0), "--max_length")
        return examples

    def read_prompts(self) -> list[dict[str, Any]]:
        columns = (self.config.prompt_column, self.config.response_column)
        samples: list[dict[str, Any]] = []
        for row, _, turns in read_conversations(
            self.read("predict"), *columns, needs_response=False
        ):
            actual = (
                turns.pop()["content"]
                if len(turns) > 1 and turns[-1]["role"] == "assistant"
                else ""
            )
            tokens = encode_prompt(self.tokenizer, turns)
            samples.append(
                {"row": row + 1, "prompt": turns[-1]["content"], "actual": actual, "tokens": tokens}
            )
        longest = max(len(sample["tokens"]) for sample in samples)
        self.check_fits(longest + self.config.max_new_tokens, "--max_new_tokens")
        return samples

    def build_training_collator(self) -> PadExamples:
        return PadExamples(self.tokenizer.pad_token_id, self.config.packing)

    def loss_weight(self, batch: Batch) -> torch.Tensor:
        return (batch["targets"] != IGNORED).sum()

    # Model

    def build_model(self) -> nn.Module:
        needs_base = self.config.mode == "train" or self.config.lora_rank > 0
        model = self.build_pretrained(self.tokenizer, needs_base)
        if self.config.lora_rank:
            model = self.add_adapters(model)
            make_lora_lean(model)
        return model

    def add_adapters(self, model: Any) -> Any:
        from peft import LoraConfig, get_peft_model

        config = self.config
        described = LoraConfig(
            task_type="CAUSAL_LM",
            r=config.lora_rank,
            lora_alpha=config.lora_alpha or 2 * config.lora_rank,
            lora_dropout=config.lora_dropout,
            target_modules=config.lora_targets or "all-linear",
        )
        paths = [f".{path}" for path, _ in model.named_modules()]
        for target in config.lora_targets:  # peft is content if any one of them matches
            if not any(path.endswith(f".{target}") for path in paths):
                known = sorted(
                    {path.rpartition(".")[2] for path in paths if not path[-1].isdigit()}
                )
                raise TrainerError(
                    f"--lora_targets {target} is no layer. There are:{', '.join(known)[1:]}."
                )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
            model = get_peft_model(model, described)
        if config.added_tokens:
            model.get_input_embeddings().requires_grad_(True)
            model.get_output_embeddings().requires_grad_(True)
        return model

    def base_parameters(self, model: nn.Module) -> list[str]:
        frozen = [
            name for name, parameter in model.named_parameters() if not parameter.requires_grad
        ]
        return frozen if self.config.lora_rank else []

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def stop_tokens(self, model: Any) -> list[int]:
        """The end of the text, and the token with which the chat template closes a response."""
        example = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        tokens, is_response = encode_example(self.tokenizer, example, "the chat template")
        closing = [t for t in np.array(tokens)[is_response][-1:].tolist() if not self.decode([t])]
        return sorted({self.tokenizer.eos_token_id, *closing})

    def report_predictions(self, path: Path) -> dict[str, float]:
        table = pd.read_csv(path, usecols=["actual", "prediction"], dtype=str, na_filter=False)
        pairs = table[table["actual"] != ""]
        matches = list(map(answers_match, pairs["prediction"], pairs["actual"]))
        return {"exact_match": float(np.mean(matches))} if matches else {}

    def export(self, weights: Path, folder: Path) -> None:
        config = self.config
        if not config.lora_rank:
            self.export_pretrained(self.tokenizer, weights, folder)
            return
        # Adapters alone need no base in memory.
        with nullcontext() if config.merge_lora else empty_parameters():
            model = self.add_adapters(self.new_pretrained(self.tokenizer, config.merge_lora))
        model.load_state_dict(load_file(weights), strict=False, assign=not config.merge_lora)
        if config.merge_lora:
            model.merge_and_unload().save_pretrained(folder)
        else:
            base = Path(config.pretrained_model)
            base_name = str(base.resolve()) if base.is_dir() else config.pretrained_model
            model.peft_config["default"].base_model_name_or_path = base_name
            model.save_pretrained(folder, save_embedding_layers=bool(config.added_tokens))
        self.tokenizer.save_pretrained(folder)


def answers_match(predicted: str, actual: str) -> bool:
    """Where the reference ends in "#### 72", as GSM8K's do, only that final number counts."""
    if "####" not in actual:
        return predicted.strip() == actual.strip()

    def final_number(text: str) -> float | None:
        _, marker, after = text.partition("####")
        numbers = re.findall(r"-?\d+(?:\.\d+)?", (after if marker else text).replace(",", ""))
        return float(numbers[0 if marker else -1]) if numbers else None

    return final_number(predicted) is not None and final_number(predicted) == final_number(actual)
