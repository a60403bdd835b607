"""Token classification, ported from a script for Hugging Face's Trainer. docs/porting.md has both.

    ENTRY=examples/port_from_hugging_face.py sh scripts/run_train_ddp.sh \\
        --train_data train.jsonl --eval_data dev.jsonl

A line is such as {"tokens": ["Ada", "left", "London"], "ner_tags": [1, 0, 5]}.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from datasets import load_dataset
from torch import nn
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    EvalPrediction,
)

from trainer import TrainConfig, Trainer, TrainerError, setting
from trainer.config import SchedulerName

TAGS = ["O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC", "B-MISC", "I-MISC"]


# These three functions are the original script's.


def load_split(path: str, tokenizer: Any) -> Any:
    def tokenize(record: dict[str, Any]) -> Any:
        encoded = tokenizer(record["tokens"], is_split_into_words=True, truncation=True)
        words = encoded.word_ids()
        # Only the first token of a word has its tag.
        encoded["labels"] = [
            -100 if word in (None, before) else record["ner_tags"][word]
            for before, word in zip([None, *words], words, strict=False)
        ]
        return encoded

    return load_dataset("json", data_files=path, split="train").map(tokenize)


def load_model(name: str) -> nn.Module:
    return AutoModelForTokenClassification.from_pretrained(
        name, id2label=dict(enumerate(TAGS)), use_safetensors=True
    )


def compute_metrics(logits_and_labels: Any) -> dict[str, float]:
    logits, labels = logits_and_labels
    predictions = np.argmax(logits, axis=2)
    is_tagged = labels != -100
    return {"accuracy": (predictions[is_tagged] == labels[is_tagged]).mean()}


@dataclass
class Config(TrainConfig):
    pretrained_model: str = setting("distilbert/distilbert-base-uncased", describes_weights=True)
    """A name on the hub, or a folder."""

    # The defaults of TrainingArguments.
    max_epochs: int | None = 3
    global_batch_size: int = 8
    learning_rate: float = 5e-5
    scheduler: SchedulerName = "linear"
    max_grad_norm: float = 1.0


class Tagger(Trainer):
    config_class = Config

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.config.pretrained_model)

    def build_dataset(self, split: str) -> Any:
        path = getattr(self.config, f"{split}_data")
        if not path:
            raise TrainerError(f"This needs --{split}_data.")
        return load_split(path, self.tokenizer)

    def build_collator(self) -> Any:
        return DataCollatorForTokenClassification(self.tokenizer)

    def build_model(self) -> nn.Module:
        return load_model(self.config.pretrained_model)

    def training_step(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return model(**batch).loss

    def eval_step(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        return {"logits": model(**batch).logits, "labels": batch["labels"]}

    def compute_metrics(self, outputs: dict[str, Any]) -> dict[str, float]:
        logits, labels = np.asarray(outputs["logits"]), np.asarray(outputs["labels"])
        return compute_metrics(EvalPrediction(logits, labels))


if __name__ == "__main__":
    Tagger.main()
