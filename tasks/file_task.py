"""What the examples share: finding each split's file, preparing it once, and reporting on it."""

import shutil
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import TrainConfig, Trainer, TrainerError, notify, require_extra
from utils.data.options import DataError, ReadOptions
from utils.data.sources import needs_datasets, resolve


@dataclass
class FileConfig(ReadOptions, TrainConfig):
    eval_fraction: float = 0.2
    """Without `eval_data`, the share of the training data to hold out. 0: evaluate nothing."""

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
            for source in self.sources(split):
                if needs_datasets(source):
                    require_extra("hf")
                resolve(source, config, refresh=True)
            report = self.prepare(split)[1]["report"]
            notify("\n  ".join([f"{split} data: {', '.join(self.sources(split))}", *report]))

    def sources(self, split: str) -> list[str]:
        return [self.source(split)]

    def source(self, split: str) -> str:
        if named := getattr(self.config, f"{split}_data"):
            return named
        if split == "eval" and self.held_out_path.exists():
            return str(self.held_out_path)
        raise TrainerError(f"This needs --{split}_data.")

    @property
    def holds_out(self) -> bool:
        """Whether this run evaluates on a part of its training data."""
        config = self.config
        return config.mode == "train" and not config.eval_data and config.eval_fraction > 0

    @property
    def held_out_path(self) -> Path:
        return self.output_dir / "task" / self.held_out_name

    def keep_with_run(self, path: Path, write: Callable[[Path], Any]) -> None:
        """Put what inference needs into the run's folder, as the training file may go away."""
        if self.world.is_main and not path.exists():
            unfinished = path.with_name(f".partial-{path.name}")
            path.parent.mkdir(exist_ok=True)
            shutil.rmtree(unfinished, ignore_errors=True)
            write(unfinished)
            unfinished.rename(path)
