"""A task's data: each split's file, its prepared form in the cache, and what is held out."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import TrainConfig, TrainerError, local_copy, require_extra, setting
from trainer.store.path import StorePath, locate
from utils.data.cache import cached, is_in_a_store
from utils.data.options import ReadOptions
from utils.data.sources import needs_datasets, resolve

from .store_cache import StoreCache

Entry = tuple[Path, dict[str, Any]]
"""Prepared data: where it lies, and a description with a "report" of lines."""


@dataclass
class FileConfig(ReadOptions, TrainConfig):
    eval_fraction: float = 0.2
    """Without `eval_data`, the share of the training data to hold out. 0: evaluate nothing."""
    skip_rows: int | None = setting(None, describes_file=True)
    legacy_reading: bool = setting(False, in_older_runs=True, kw_only=True)
    cache_dir: str | None = setting(None, changes_result=False)

    def __post_init__(self) -> None:
        if not 0 <= self.eval_fraction < 1:
            raise TrainerError(
                f"--eval_fraction must be from 0 to below 1, not {self.eval_fraction}."
            )

    def shared_cache(self) -> StoreCache | None:
        if not is_in_a_store(self.cache_dir):
            return None
        place = locate(str(self.cache_dir))
        if not isinstance(place, StorePath) or place.is_link:
            raise TrainerError(
                "--cache_dir takes a folder's path, or a URL such as s3://bucket/cache."
            )
        return StoreCache(place)

    def train_by_default(self, **limit: int) -> None:
        """A default length that gives way to either --max_epochs or --max_steps."""
        if self.max_epochs is None and self.max_steps is None:
            vars(self).update(limit)


@dataclass
class DataCache:
    config: FileConfig

    def splits(self) -> list[str]:
        """The splits that this launch reads from files of their own."""
        if self.config.mode == "export":
            return []
        if self.config.mode != "train":
            return [self.config.mode]
        return ["train", "eval"] if self.config.eval_data else ["train"]

    def given_source(self, split: str) -> str | None:
        """The value of --train_data, --eval_data or --predict_data."""
        return getattr(self.config, f"{split}_data")

    def local_copy(self, source: str) -> str:
        """A source in a store is copied into the cache. Any other stays as it is."""
        cache_dir = self.config.cache_dir
        return local_copy(source, None if is_in_a_store(cache_dir) else cache_dir)

    def refresh(self, source: str) -> list[str]:
        """Download the source if it is new or has changed. Returns lines about its files."""
        if needs_datasets(source):
            require_extra("hf", "datasets")
        notes: list[str] = []
        resolve(source, self.config, refresh=True, notes=notes)
        return notes

    def entry(self, kind: str, key: object, build: Callable[[Path], dict[str, Any]]) -> Entry:
        """`build(folder)` fills and describes the entry, unless the cache has one for `key`."""
        return cached(self.config, kind, key, build)

    # Holding data out

    @property
    def holds_out(self) -> bool:
        """Whether this run evaluates on a part of its training data."""
        config = self.config
        return config.mode == "train" and not config.eval_data and config.eval_fraction > 0

    def is_held_out(self, split: str) -> bool:
        return split == "eval" and self.holds_out

    def fraction_to_hold_out(self, split: str) -> float:
        return self.config.eval_fraction if split == "train" and self.holds_out else 0

    def skips(self, split: str) -> bool:
        """An export needs no data, and a training may have nothing to evaluate."""
        if self.config.mode == "export":
            return True
        if split != "eval" or self.config.mode != "train":
            return False
        return not self.holds_out and not self.config.eval_data
