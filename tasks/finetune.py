"""Fine-tune a Hugging Face causal model on responses, whole or with LoRA."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from networks.causal_lm import Batch
from trainer import TrainerError
from utils.data.cache import digest, file_digest
from utils.data.conversations import read_conversations
from utils.data.examples import Group
from utils.data.mixture import IGNORED
from utils.data.packing import Examples, PadExamples
from utils.data.ragged import Ragged
from utils.data.tables import Table

from .chat import ChatConfig, ChatTask


@dataclass
class FinetuneConfig(ChatConfig):
    response_column: str | None = None
    """Unset: a column with a usual name, such as response, answer or output."""
    example_per_response: bool = False
    """Learn each response of a chat as the last turn of an example, with its reasoning."""
    packing: bool = False
    """Fill rows of `max_length` with several examples, which cannot see each other."""

    learning_rate: float = None  # type: ignore[assignment]
    """Unset: 5e-4 with LoRA, and 2e-5 without."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate is None:
            self.learning_rate = 5e-4 if self.lora_rank else 2e-5


class Finetune(ChatTask):
    """A batch has "input_ids" and "targets", each (rows, tokens) and padded on the right.

    A target is the token after that input, or -100 where none is learnt. With packing,
    "position_ids" start again from 0 at each example.
    """

    config_class = FinetuneConfig

    def reading_settings(self) -> list[Any]:
        config = self.config
        return [config.prompt_column, config.response_column, config.example_per_response]

    def read_groups(self, table: Table) -> list[Group]:
        prompt, response, splits = self.reading_settings()
        return [
            (row, place, [chat])
            for row, place, whole in read_conversations(table, prompt, response, True)
            for chat in (whole.one_per_response() if splits else [whole])
        ]

    def open_examples(self, folder: Path, chosen: np.ndarray) -> Examples:
        capacity = self.config.max_length if self.config.packing else None
        fingerprint = digest(
            [file_digest(folder / name) for name in ("inputs.bin", "targets.bin")], capacity
        )
        examples = Examples(
            Ragged(folder, "inputs"), Ragged(folder, "targets"), chosen, capacity, fingerprint
        )
        longest = examples.lengths.max(initial=0)
        self.check_fits(longest, "--max_length")
        chunk = getattr(self.model_files.config.get_text_config(), "attention_chunk_size", None)
        if capacity and chunk and longest > chunk:  # a probe is too short to meet a chunk's end
            raise TrainerError(
                f"The model attends within chunks of {chunk} tokens of a row, which would cut "
                "packed examples in two. Lower --max_length to that, or leave out --packing."
            )
        return examples

    def build_training_collator(self) -> PadExamples:
        return PadExamples(self.tokenizer.pad_token_id, self.config.packing)

    def loss_weight(self, batch: Batch) -> torch.Tensor:
        return (batch["targets"] != IGNORED).sum()

    def report_predictions(self, path: Path) -> dict[str, float]:
        table = pd.read_csv(path, usecols=["actual", "prediction"], dtype=str, na_filter=False)
        pairs = table[table["actual"] != ""]
        matches = list(map(answers_match, pairs["prediction"], pairs["actual"]))
        return {"exact_match": float(np.mean(matches))} if matches else {}


def answers_match(predicted: str, actual: str) -> bool:
    """Where the reference ends in "#### 72", as GSM8K's do, only that final number counts."""
    predicted, actual = (text.rpartition("</think>")[2] for text in (predicted, actual))
    if not re.search(r"####\s*\$?-?\d[\d,.]*\s*\Z", actual):
        return predicted.strip() == actual.strip()

    def final_number(text: str) -> float | None:
        _, marker, after = text.partition("####")
        numbers = re.findall(r"-?\d+(?:\.\d+)?", (after if marker else text).replace(",", ""))
        return float(numbers[0 if marker else -1]) if numbers else None

    return final_number(predicted) is not None and final_number(predicted) == final_number(actual)
