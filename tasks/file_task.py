"""What the examples share: finding each split's file, preparing it once, and holding data out."""

import shutil
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer import (
    TrainConfig,
    Trainer,
    TrainerError,
    local_copy,
    notify,
    replacing,
    require_extra,
    setting,
)
from utils.data.options import DataError, ReadOptions
from utils.data.sources import needs_datasets, resolve


@dataclass
class FileConfig(ReadOptions, TrainConfig):
    eval_fraction: float = 0.2
    """Without `eval_data`, the share of the training data to hold out. 0: evaluate nothing."""
    sanity_eval_batches: int = field(default=2, kw_only=True)
    skip_rows: int | None = setting(None, describes_file=True)

    def __post_init__(self) -> None:
        if not 0 <= self.eval_fraction < 1:
            raise TrainerError(
                f"--eval_fraction must be from 0 to below 1, not {self.eval_fraction}."
            )

    def train_by_default(self, **limit: int) -> None:
        """A default length that gives way to either --max_epochs or --max_steps."""
        if self.max_epochs is None and self.max_steps is None:
            vars(self).update(limit)


class FileTask(Trainer):
    input_errors = (DataError,)
    held_out_name = "held_out.jsonl"

    @abstractmethod
    def prepare(self, split: str) -> tuple[Path, dict[str, Any]]:
        """The split's cache entry: its folder, and a description with a "report" of lines."""

    def prepare_data(self) -> None:
        config = self.config
        splits = ["train", "eval"] if config.eval_data else ["train"]
        for split in splits if config.mode == "train" else [config.mode]:
            left_out: list[str] = []
            for source in self.sources(split):
                if needs_datasets(source):
                    require_extra("hf", "datasets")
                resolve(source, config, refresh=True, notes=left_out)
            report = self.prepare(split)[1]["report"] + left_out
            if split == "eval" and config.mode == "train":
                report += self.overlap()
            self.report_data(split, report)

    def report_data(self, split: str, lines: list[str]) -> None:
        named = getattr(self.config, f"{split}_data") or ", ".join(self.sources(split))
        notify("\n  ".join([f"{split} data: {named}", *lines]))

    def overlap(self) -> list[str]:
        """Lines about what --eval_data shares with the training data."""
        return []

    def sources(self, split: str) -> list[str]:
        return [self.source(split)]

    def source(self, split: str) -> str:
        if named := getattr(self.config, f"{split}_data"):
            return local_copy(named, self.config.cache_dir)
        if split == "eval" and self.held_out_path.exists():
            return str(self.held_out_path)
        raise TrainerError(f"This needs --{split}_data.")

    def keep_with_run(self, path: Path, write: Callable[[Path], Any]) -> None:
        """Put what inference needs into the run's folder, as the training file may go away."""
        if self.world.is_main and not path.exists():
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as unfinished:
                write(unfinished)

    # Holding data out

    @property
    def holds_out(self) -> bool:
        """Whether this run evaluates on a part of its training data."""
        config = self.config
        return config.mode == "train" and not config.eval_data and config.eval_fraction > 0

    @property
    def held_out_path(self) -> Path:
        return self.output_dir / "task" / self.held_out_name

    def skips_split(self, split: str) -> bool:
        """Training goes without evaluation if there is no --eval_data and nothing is held out."""
        config = self.config
        return (
            split == "eval" and config.mode == "train" and not (self.holds_out or config.eval_data)
        )

    def is_held_out_split(self, split: str) -> bool:
        return split == "eval" and self.holds_out

    def fraction_to_hold_out(self, split: str) -> float:
        return self.config.eval_fraction if split == "train" and self.holds_out else 0

    def prepared_path(self, split: str) -> Path:
        """The cache entry with the split's samples. Held-out ones are in the training data's."""
        return self.prepare("train" if self.is_held_out_split(split) else split)[0]

    def select_split_rows(self, split: str, is_held: np.ndarray, folder: Path) -> np.ndarray:
        """The split's rows of the cache entry in `folder`. The run keeps its held-out file."""
        chosen = np.flatnonzero(is_held == self.is_held_out_split(split))
        if self.is_held_out_split(split) and len(chosen):
            copy = partial(shutil.copyfile, folder / self.held_out_name)
            self.keep_with_run(self.held_out_path, copy)
        return chosen
