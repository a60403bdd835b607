"""The base of a task that reads users' files: it prepares each split once, and reports on it."""

import shutil
from abc import abstractmethod
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from trainer import TrainConfig, Trainer, TrainerError, notice
from utils.data.options import DataError

from .data_cache import DataCache, Entry, FileConfig
from .data_report import print_report
from .run_files import RunFiles


class FileTask(Trainer):
    """A task holds its parts as properties, because one trainer may train, evaluate and predict in
    turn, with other settings each time.
    """

    config_class: ClassVar[type[TrainConfig]] = FileConfig
    input_errors = (DataError,)
    checkpointed_task_files = ("tokenizer", "model_config", "processor")
    held_out_name = "held_out.jsonl"
    saved_task_folder: Path | None = None
    """The files that came with the weights which this launch opens."""

    @property
    def data_cache(self) -> DataCache:
        return DataCache(self.config)

    @property
    def run_files(self) -> RunFiles:
        return RunFiles(self.output_dir / "task", self.world.is_main)

    @property
    def held_out_path(self) -> Path | None:
        """Inference takes the rows that the weights' own run held out."""
        is_training = self.config.mode == "train"
        folder = self.run_files.folder if is_training else self.saved_task_folder
        return folder / self.held_out_name if folder else None

    def load_task_files(self, folder: Path | None) -> None:
        if "saved_task_folder" in vars(self) and folder != self.saved_task_folder:
            # An earlier call of this trainer has loaded the files of other weights.
            for name in list(vars(self)):
                if isinstance(getattr(type(self), name, None), cached_property):
                    delattr(self, name)
        self.saved_task_folder = folder

    @abstractmethod
    def prepare(self, split: str) -> Entry:
        """The split's entry in `data_cache`."""

    def prepare_data(self) -> None:
        if self.config.legacy_reading and self.config.mode == "train":
            notice(
                "this run reads its files as release 1.1 did, which misread some. The changelog "
                "lists them. To read them anew, branch with --new_data --legacy_reading false."
            )
        for split in self.data_cache.splits():
            about_files = self.refresh_sources(split)
            report = self.prepare(split)[1]["report"] + about_files
            if split == "eval" and self.config.mode == "train":
                report += self.overlap()
            named = self.data_cache.given_source(split) or ", ".join(self.sources(split))
            print_report(f"{split} data", named, report)

    def refresh_sources(self, split: str) -> list[str]:
        """Download what has changed. Returns lines for the report."""
        return [line for source in self.sources(split) for line in self.data_cache.refresh(source)]

    def overlap(self) -> list[str]:
        """Lines about what --eval_data shares with the training data."""
        return []

    def sources(self, split: str) -> list[str]:
        return [self.source(split)]

    def source(self, split: str) -> str:
        if given := self.data_cache.given_source(split):
            return self.data_cache.local_copy(given)
        if split == "eval" and self.held_out_path and self.held_out_path.exists():
            return str(self.held_out_path)
        raise TrainerError(f"This needs --{split}_data.")

    def prepared_path(self, split: str) -> Path:
        """The cache entry with the split's samples. Held-out ones are in the training data's."""
        return self.prepare("train" if self.data_cache.is_held_out(split) else split)[0]

    def select_split_rows(self, split: str, is_held: np.ndarray, folder: Path) -> np.ndarray:
        """The split's rows of the cache entry in `folder`. The run keeps its held-out file."""
        wants_held_out = self.data_cache.is_held_out(split)
        chosen = np.flatnonzero(is_held == wants_held_out)
        if wants_held_out and len(chosen):
            copy = partial(shutil.copyfile, folder / self.held_out_name)
            self.run_files.keep(self.held_out_name, copy)
        return chosen
