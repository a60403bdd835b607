"""Fine-tune a Hugging Face causal model on responses, whole or with LoRA."""

import re
import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from networks.causal_lm import FOR_MODEL, Batch
from trainer import TrainerError
from utils.data.cache import digest, file_digest
from utils.data.conversations import drop_bad_records, has_conversations
from utils.data.examples import Group, prepared_groups
from utils.data.mixture import IGNORED, Mixture
from utils.data.packing import Examples, JoinedExamples, PadExamples
from utils.data.picture_examples import PictureExamples, WithPictures, write_picture_examples
from utils.data.prepared_tokens import TOKENS
from utils.data.ragged import Ragged
from utils.data.tables import Table

from .chat import ChatConfig
from .mixing import MixtureSampler, SourceFlags
from .vision import Chats, VisionFlags
from .vision_task import VisionTask


@dataclass
class FinetuneConfig(VisionFlags, SourceFlags, ChatConfig):
    response_column: str | None = None
    """Unset: a column with a usual name, such as response, answer or output."""
    keep_column: str | None = field(default=None, kw_only=True)
    """A column that is false for records not to learn, or none. Unset: found, as in KTO's data."""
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
        if self.draws_by_weight and (self.sampler != "random" or self.global_batch_tokens):
            raise TrainerError(
                "--source_weights and --when_source_ends draw each batch at random: drop --sampler "
                "and --global_batch_tokens."
            )

    @property
    def draws_by_weight(self) -> bool:
        return bool(self.source_weights) or self.when_source_ends == "stop"


class Finetune(VisionTask):
    """A batch has "input_ids" and "targets", each (rows, tokens) and padded on the right.

    A target is the token after that input, or -100 where none is learnt. With packing,
    "position_ids" start again from 0 at each example.
    """

    config_class = FinetuneConfig

    def reading_settings(self) -> list[Any]:
        config = self.config
        return [
            config.prompt_column,
            config.response_column,
            config.example_per_response,
            config.keep_column,
        ]

    def read_groups(self, table: Table) -> list[Group]:
        prompt = self.config.prompt_column
        if TOKENS in table.frame:
            if prompt == TOKENS or not (prompt or has_conversations(table)):
                return prepared_groups(table, len(self.tokenizer))
            table.note(f"{TOKENS} is not used. To train on it: --prompt_column {TOKENS}")
        return [(row, place, [chat]) for row, place, chat in self.example_chats(table)]

    def example_chats(self, table: Table) -> Chats:
        for row, place, whole in self.read_chats(table, needs_response=True):
            for chat in whole.one_per_response() if self.config.example_per_response else [whole]:
                yield row, place, chat

    def sources(self, split: str) -> list[str]:
        config = self.config
        if split == "train" and config.sources:
            return [self.data_cache.local_copy(each) for each in config.sources]
        if split == "eval" and not config.eval_data and self.held_out_path:
            # A run of several sources keeps a file for each, as their columns may differ.
            parts = sorted(self.held_out_path.parent.glob("held_out-*.jsonl"))
            return list(map(str, parts)) or super().sources(split)
        return super().sources(split)

    def build_dataset(self, split: str) -> Any:
        is_held_out = self.data_cache.is_held_out(split)
        read_split = "train" if is_held_out else split
        if self.data_cache.skips(split) or len(self.sources(read_split)) == 1:
            return super().build_dataset(split)
        self.agree_on_date()
        parts = []
        for number, source in enumerate(self.sources(read_split)):
            folder = self.prepare_source(read_split, source)[0]
            chosen = np.flatnonzero(np.load(folder / "is_held.npy") == is_held_out)
            if is_held_out and len(chosen):
                copy = partial(shutil.copyfile, folder / self.held_out_name)
                self.run_files.keep(f"held_out-{number:04d}.jsonl", copy)
            if len(chosen) or split == "train":
                parts.append(self.open_examples(folder, chosen))
        weights = list(map(float, self.config.source_weights)) if split == "train" else []
        fingerprint = digest([part.fingerprint for part in parts], weights)
        return JoinedExamples(parts, fingerprint) if parts else None

    def build_sampler(self, dataset: Any) -> Any:
        config = self.config
        if not config.draws_by_weight:
            return super().build_sampler(dataset)
        counts = [len(part) for part in getattr(dataset, "datasets", [dataset])]
        size, weights = config.global_batch_size, config.source_weights or counts
        mixture = Mixture(counts, {1: size}, {1: list(weights)}, config.seed)
        return MixtureSampler(mixture, size, stops=config.when_source_ends == "stop")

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
        return PictureExamples(examples, folder) if self.sees_pictures else examples

    def write_samples(self, table: Table, fraction: float, held_out: Path) -> list[str]:
        config = self.config
        # A run's held-out records have been through this, and no longer have that column.
        if Path(table.source).parent != self.saved_task_folder:
            drop_bad_records(table, config.keep_column, [table.find(config.response_column or "")])
        if not self.sees_pictures:
            return super().write_samples(table, fraction, held_out)
        template, processor, limit = (
            self.new_template(),
            self.vision.processor,
            self.config.max_length,
        )
        chats = self.example_chats(table)
        return write_picture_examples(table, chats, template, processor, limit, fraction, held_out)

    def build_training_collator(self) -> Any:
        collate = PadExamples(self.tokenizer.pad_token_id, self.config.packing)
        if not self.sees_pictures:
            return collate
        return WithPictures(collate, self.vision.processor, FOR_MODEL)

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
