"""Classify texts, with a small bag of words or with any Hugging Face encoder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from networks.bag_of_words import BagOfWords
from trainer import TrainerError, require_at_least, setting
from trainer.config import SamplerName, SchedulerName
from utils.data.cache import digest, file_digest
from utils.data.label_sets import SINGLE, find_separator, read_label_sets, split_labels
from utils.data.labelled_text import (
    UNKNOWN,
    LabelledTexts,
    PadToLongest,
    find_label_column,
    find_text_columns,
    hash_pair,
    hold_out,
    hold_out_label_sets,
    read_labels,
    sorted_labels,
)
from utils.data.leaks import revealing_words, shared_rows
from utils.data.options import DataError
from utils.data.ragged import Ragged, describe_lengths
from utils.data.sources import content_key
from utils.data.tables import read_table
from utils.data.tokenizers import fingerprint_of
from utils.plots import plot_confusion

from . import migrate
from .data_cache import Entry
from .file_task import FileTask
from .hugging_face import PROBE_TEXT, HuggingFaceConfig, ModelFiles, PretrainedModel


@dataclass
class ClassifyConfig(HuggingFaceConfig):
    text_column: str | None = None
    """One column, or a pair such as title,body. Unset: those that hold prose."""
    label_column: str | None = None
    """Unset: the column called label, or else the only other one."""
    label_separator: str | None = field(default=None, kw_only=True)
    """What stands between several labels in a cell, or none for one label. Unset: recognised."""
    max_length: int = 512
    """Tokens to read of each text."""
    hash_size: int = setting(2**19, describes_weights=True)
    """The size of the small model's table of words and word pairs."""

    learning_rate: float = None  # type: ignore[assignment]
    """Unset: 0.02 for the small model, and 5e-5 for a pretrained one."""
    sampler: SamplerName = "length_grouped"
    micro_batch_size: int | None = 16
    scheduler: SchedulerName = "linear"
    warmup: float = 0.05
    max_grad_norm: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.train_by_default(max_epochs=2 if self.pretrained_model else 3)
        require_at_least(self, 1, "max_length hash_size")
        if self.learning_rate is None:
            self.learning_rate = 5e-5 if self.pretrained_model else 0.02


class Classify(FileTask):
    config_class = ClassifyConfig
    auto_class_name = "AutoModelForSequenceClassification"
    labels: Sequence[str] = ()
    """Those of the stored weights, or else of the training data."""
    columns: tuple[str | None, str | None] = (None, None)
    layout: Sequence[int] = ()
    """The training file's, as in `Table`."""
    separator = SINGLE
    """What stands between the labels in a cell."""
    saved_separator: str | None = None
    """That of the weights which this run starts from."""

    @property
    def is_multi_label(self) -> bool:
        return self.separator != SINGLE

    @cached_property
    def model_files(self) -> ModelFiles:
        return ModelFiles.of(self.config.pretrained_model, self.config, self.saved_task_folder)

    @property
    def pretrained(self) -> PretrainedModel:
        changes = {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: number for number, label in enumerate(self.labels)},
            "pad_token_id": self.tokenizer.pad_token_id,
        }
        if self.is_multi_label:
            changes["problem_type"] = "multi_label_classification"
        return PretrainedModel(
            config=self.config,
            files=self.model_files,
            auto_class_name=self.auto_class_name,
            tokenizer=self.tokenizer,
            changes=changes,
        )

    @cached_property
    def tokenizer(self) -> Any:
        if not self.config.pretrained_model:
            return None
        tokenizer = self.model_files.load_tokenizer(self.config.pretrained_model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def prepare(self, split: str) -> Entry:
        config, source, tokenizer = self.config, self.source(split), self.tokenizer
        known = (None, None) if split == "train" else self.columns
        text_name, label_name = config.text_column or known[0], config.label_column or known[1]
        limit = (
            min(config.max_length, tokenizer.model_max_length) if tokenizer else config.max_length
        )
        fraction = self.data_cache.fraction_to_hold_out(split)
        layout = [] if split == "train" else list(self.layout)
        known_separator = config.label_separator or (
            self.saved_separator if split == "train" else self.separator
        )

        def build(folder: Path) -> dict[str, Any]:
            expected = [*(text_name or "text").split(","), text_name, label_name or "label"]
            table = read_table(source, config, expected, split == "predict", layout)
            text_columns = find_text_columns(table, text_name, label_name)
            if split == "predict":
                label_column = table.find(label_name or "label")
                label_column = None if label_column in text_columns else label_column
            else:
                label_column = find_label_column(table, label_name, text_columns)
                is_empty = pd.concat([table.text(each) == "" for each in text_columns], axis=1)
                table.drop(is_empty.all(axis=1), "without a text")
                table.drop(
                    table.text(label_column).isin(["", *config.missing_values]), "without a label"
                )
            table.note_unused([*text_columns, label_column])
            parts = {column: table.text(column) for column in text_columns}
            texts = reduce(lambda first, second: first + "\n" + second, parts.values())
            labels = table.keys(label_column) if label_column else texts.str[:0]
            separator = known_separator or find_separator(table, label_column or "", labels)
            if label_column and separator == SINGLE:  # which takes 1,0 for the number 1
                labels = read_labels(table, label_column)
            label_sets = read_label_sets(labels, separator)
            each_label = pd.Series([label for own in label_sets for label in own], dtype=object)
            lengths = self.write_tokens(folder, [part.tolist() for part in parts.values()], limit)
            if separator == SINGLE or config.legacy_reading:
                is_held = hold_out(labels, fraction)
            else:
                is_held = hold_out_label_sets(label_sets, fraction)
            rows = pd.DataFrame({"text": texts, "label": labels, "is_held": is_held})
            rows.reset_index(drop=True).to_parquet(folder / "rows.parquet")
            held = pd.DataFrame({**parts, label_column or "label": labels})[is_held]
            held.to_json(folder / self.held_out_name, orient="records", lines=True)
            counts = each_label.value_counts()
            report = [
                f"{len(texts)} rows; text: {' and '.join(parts)}, label: {label_column or 'none'}",
                f"{len(counts)} labels: "
                + ", ".join(f"{k} ({n})" for k, n in counts.head(12).items()),
                describe_lengths(lengths, limit),
            ]
            if separator != SINGLE:
                report.append(f"multi-label: cells are split at '{separator}' (--label_separator)")
            if split == "train":
                sample = rows.iloc[:: len(rows) // 2000 + 1]
                report += revealing_words(sample["text"], sample["label"])
            if fraction:
                report.append(f"{is_held.sum()} rows held out, the same share of each label")
                report += shared_rows(
                    rows[~is_held][["text"]], rows[is_held][["text"]], "held-out texts"
                )
            return {
                "columns": [",".join(text_columns), label_column],
                "layout": table.layout,
                "labels": sorted_labels(each_label),
                "separator": separator,
                "report": report + table.notes,
            }

        key = [
            content_key(source, config),
            text_name,
            label_name,
            split,
            known_separator,
            fraction,
            limit,
            layout,
        ]
        folder, found = self.data_cache.entry(
            "classify", [key, tokenizer and fingerprint_of(tokenizer)], build
        )
        if split == "train":
            self.columns, self.separator = tuple(found["columns"]), found["separator"]
            self.layout = found["layout"]
            self.labels = self.labels or found["labels"]
            if len(self.labels) < 2:
                raise DataError(
                    f"{source} has only the label {''.join(self.labels)}. Check --label_column."
                )
        casefolded = {label.casefold() for label in self.labels}
        if unseen := [label for label in found["labels"] if label.casefold() not in casefolded]:
            if split == "train":
                raise TrainerError(
                    f"The dataset has changed: the saved weights know no label {unseen[0]}. "
                    "To start afresh, use another --output_dir or --overwrite."
                )
            fate = "not scored" if self.is_multi_label else "always wrong"
            found["report"].append(f"never seen in training, so {fate}: {', '.join(unseen[:12])}")
        return folder, found

    def write_tokens(self, folder: Path, parts: list[list[str]], limit: int) -> np.ndarray:
        """`parts` has one column of texts, or two. Returns the lengths."""
        if not self.tokenizer:
            hashed = (hash_pair(texts, limit) for texts in zip(*parts, strict=True))
            return Ragged.write(folder, "tokens", hashed)
        encoded = self.tokenizer(*parts, truncation=True, max_length=limit)
        if len(parts) == 2 and "token_type_ids" in encoded:
            Ragged.write(folder, "types", encoded["token_type_ids"])
        return Ragged.write(folder, "tokens", encoded["input_ids"])

    def overlap(self) -> list[str]:
        paths = (self.prepare(split)[0] / "rows.parquet" for split in ("train", "eval"))
        training, evaluation = (pd.read_parquet(path, columns=["text"]) for path in paths)
        return shared_rows(training, evaluation, "evaluation texts")

    def classes_of(self, labels: pd.Series) -> np.ndarray:
        """Each row's class or, with several labels, a row of whether it has each."""
        numbers = {label.casefold(): number for number, label in enumerate(self.labels)}
        if not self.is_multi_label:
            return np.array([numbers.get(label.casefold(), UNKNOWN) for label in labels])
        has_label = np.zeros((len(labels), len(self.labels) + 1), bool)  # the last is UNKNOWN
        for row, own in zip(has_label, read_label_sets(labels, self.separator), strict=True):
            row[[numbers.get(label.casefold(), UNKNOWN) for label in own]] = True
        return has_label[:, :-1]

    def build_dataset(self, split: str) -> LabelledTexts | None:
        if self.data_cache.skips(split):
            return None
        folder = self.prepared_path(split)
        rows, tokens = pd.read_parquet(folder / "rows.parquet"), Ragged(folder, "tokens")
        classes = self.classes_of(rows["label"])
        chosen = self.select_split_rows(split, rows["is_held"].to_numpy(), folder)
        if self.data_cache.is_held_out(split) and not len(chosen):
            raise DataError("There are too few rows to hold any out. Set --eval_fraction 0.")
        if split == "predict":
            self.predicted_rows = rows
        fingerprint = digest(file_digest(folder / "tokens.bin"), classes[chosen].tolist())
        types = Ragged(folder, "types") if (folder / "types.bin").exists() else None
        texts = LabelledTexts(tokens, classes, chosen, fingerprint, types)
        if split == "train":
            self.train_texts, self.train_rows = texts, folder / "rows.parquet"
        return texts

    def sample_text(self, batch: dict[str, torch.Tensor]) -> str:
        row = self.rows_to_show.iloc[int(batch["row"][0])]
        return f"{row['label']}: {row['text']}"

    @cached_property
    def rows_to_show(self) -> pd.DataFrame:
        return pd.read_parquet(self.train_rows)

    def build_collator(self) -> PadToLongest:
        return PadToLongest(self.tokenizer.pad_token_id if self.tokenizer else 0)

    def build_model(self) -> nn.Module:
        if not self.tokenizer:
            model = BagOfWords(len(self.labels), self.config.hash_size)
            if self.config.mode == "train":
                model.weigh_terms(DataLoader(self.train_texts, 64, collate_fn=PadToLongest(0)))
            return model
        with_weights = self.config.mode == "train"
        return self.pretrained.build(
            self.run_files, self.world.size, self.needs_initial_weights, with_weights
        )

    def logits(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        names = ("input_ids", "attention_mask", "token_type_ids")
        output = model(**{name: batch[name] for name in names if name in batch})
        return getattr(output, "logits", output).float()

    def training_step(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.loss(self.logits(model, batch), batch["label"])

    def loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self.is_multi_label:
            return F.binary_cross_entropy_with_logits(logits, labels.to(logits))
        return F.cross_entropy(logits, labels, ignore_index=UNKNOWN)

    def eval_step(
        self, model: nn.Module, batch: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        return {"logits": self.logits(model, batch), "label": batch["label"]}

    def compute_metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

        logits, labels = outputs["logits"].double(), outputs["label"]
        predicted = logits > 0 if self.is_multi_label else logits.argmax(1)
        metrics = {
            "loss": self.loss(logits, labels).item(),
            "accuracy": accuracy_score(labels, predicted),
            "macro_f1": f1_score(labels, predicted, average="macro", zero_division=0),
        }
        if self.is_multi_label:
            metrics["micro_f1"] = f1_score(labels, predicted, average="micro", zero_division=0)
            return metrics
        is_known = (labels != UNKNOWN) & logits.isfinite().all(1)
        if len(self.labels) == 2 and len(labels[is_known].unique()) == 2:
            metrics["auc"] = roc_auc_score(labels[is_known], logits.diff()[is_known, 0])
        return metrics

    def predict_step(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> dict[str, Any]:
        logits = self.logits(model, batch)
        if self.is_multi_label:
            probability = logits.abs().sigmoid().prod(1)  # of exactly this set
            sets = ([self.labels[n] for n in row.nonzero()[:, 0].tolist()] for row in logits > 0)
            predictions = list(map(self.join_labels, sets))
        else:
            probability, chosen = logits.softmax(1).max(1)
            predictions = [self.labels[number] for number in chosen.tolist()]
        rows = self.predicted_rows.iloc[batch["row"].tolist()]
        return {
            "row": batch["row"] + 1,
            "prediction": predictions,
            "probability": probability,
            "actual": rows["label"].tolist(),
            "text": rows["text"].tolist(),
        }

    def join_labels(self, labels: list[str]) -> str:
        is_plain = not any(self.separator in label for label in labels)
        return self.separator.join(labels) if is_plain else json.dumps(labels, ensure_ascii=False)

    def report_predictions(self, path: Path) -> dict[str, float]:
        table = pd.read_csv(path, usecols=["actual", "prediction"], dtype=str, na_filter=False)
        table = table[table["actual"] != ""]
        if table.empty:
            return {}

        def spelt_alike(cell: str) -> str:
            return self.separator.join(sorted(split_labels(cell.lstrip("'"), self.separator)))

        actual, predicted = (table[name].map(spelt_alike) for name in ("actual", "prediction"))
        plot_confusion(actual, predicted, path.with_suffix(".png"))
        return {"accuracy": (actual.str.casefold() == predicted.str.casefold()).mean()}

    def task_state(self) -> dict[str, Any]:
        of_the_file = {"columns": list(self.columns), "layout": list(self.layout)}
        return {"labels": self.labels, "separator": self.separator, **of_the_file}

    def load_task_state(self, state: dict[str, Any]) -> None:
        state = migrate.classify_state(state)
        self.labels, self.columns = state["labels"], tuple(state["columns"])
        self.separator = self.saved_separator = state["separator"]
        self.layout = state["layout"]

    def export(self, weights: Path, folder: Path) -> None:
        if self.tokenizer:
            self.pretrained.export(weights, folder)

    def export_probe(self, model: nn.Module, device: torch.device) -> torch.Tensor | None:
        if not self.tokenizer:
            return None
        encoded = self.tokenizer(PROBE_TEXT, return_tensors="pt")
        length = self.config.max_length
        return self.logits(
            model, {name: each[:, :length].to(device) for name, each in encoded.items()}
        )

    def load_export(self, folder: Path) -> nn.Module | None:
        return self.pretrained.load_export(folder)
