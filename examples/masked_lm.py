"""A masked language model: an encoder from transformers goes on learning from your own text.

    ENTRY=examples/masked_lm.py sh scripts/run_train_ddp.sh --train_data corpus.txt

Each line is a sample, and every tenth is held out. export/ is a folder for `from_pretrained`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

from trainer import TrainConfig, Trainer, TrainerError, local_copy, setting


@dataclass
class Config(TrainConfig):
    pretrained_model: str = setting("distilbert/distilbert-base-uncased", describes_weights=True)
    """A name on the hub, or a folder."""
    max_length: int = 128
    """A longer line is cut into several samples of so many tokens."""

    learning_rate: float = 5e-5
    micro_batch_size: int | None = (
        8  # Fixed, so that the masks are the same on any number of ranks.
    )


class MaskedLM(Trainer):
    config_class = Config

    def build_dataset(self, split: str) -> Any:
        config = self.config
        if not config.train_data:
            raise TrainerError("This needs --train_data, a text file in UTF-8.")
        self.tokenizer = AutoTokenizer.from_pretrained(config.pretrained_model)
        text = Path(local_copy(config.train_data)).read_text("utf-8-sig")
        lines = [line for line in text.splitlines() if line.strip()]
        chosen = [line for n, line in enumerate(lines) if (n % 10 != 0) == (split == "train")]
        encoded = self.tokenizer(
            chosen, truncation=True, max_length=config.max_length, return_overflowing_tokens=True
        )
        return [{"input_ids": tokens} for tokens in encoded["input_ids"]]

    def build_collator(self) -> Any:
        """It masks other tokens in each epoch, and the same ones in each evaluation."""
        return DataCollatorForLanguageModeling(self.tokenizer, mlm_probability=0.15)

    def build_model(self) -> nn.Module:
        name = self.config.pretrained_model
        return AutoModelForMaskedLM.from_pretrained(name, use_safetensors=True)

    def training_step(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return model(**batch).loss

    def loss_weight(self, batch: Any) -> torch.Tensor:
        """The loss is a mean over the masked tokens, of which a micro-batch may have none."""
        return (batch["labels"] != -100).sum()

    def eval_step(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        """The model gets the labels, so the trainer also logs its loss as eval/loss."""
        is_right = model(**batch).logits.argmax(-1) == batch["labels"]
        return {"right": is_right.sum(1), "masked": (batch["labels"] != -100).sum(1)}

    def compute_metrics(self, outputs: dict[str, Any]) -> dict[str, float]:
        return {"accuracy": outputs["right"].sum() / outputs["masked"].sum()}


if __name__ == "__main__":
    MaskedLM.main()
