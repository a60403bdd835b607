"""The datasets, samplers and collators of wide programs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

from ..choices import Choices
from .losses import CLASSES, IGNORED

SIZE, BATCH_SIZE = 16, 6


def samples(count: int) -> list[dict[str, Any]]:
    generator, made = torch.Generator().manual_seed(count), []
    for index in range(count):
        length, label = 1 + index * 5 % 4, torch.tensor(index * index // 3 % CLASSES)
        sample = {
            "x": torch.randn(length, 3, generator=generator),
            "tokens": torch.randint(CLASSES, (length,), generator=generator),
            "label": label,
            "partial": torch.tensor(IGNORED) if index in (3, 4, 5, 8) else label,
        }
        made.append({**sample, "is_odd": index in (1, 10, 13)})
    return made


class Rows(data.Dataset):
    def __init__(self, choices: Choices) -> None:
        self.rows, self.choices, self.scale = samples(SIZE), choices, 1.0
        self.seeded, self.unseeded = np.random.default_rng(0), np.random.default_rng()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = {**self.rows[index], "x": self.rows[index]["x"] * self.scale}
        if "unseeded" in self.choices.get("data", ""):
            sample |= {"unused": self.unseeded.random(), "coin": self.unseeded.random() < 0.02}
        if self.choices.get("noise") == "augmentation":
            sample["x"] += 0.1 * torch.randn_like(sample["x"])
        if self.choices.get("noise") == "own_generators":
            sample["x"] += 0.1 * self.seeded.random()
        return sample


class RowsAtOnce(Rows):
    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        return [self[index] for index in indices]


class RowsOfEpoch(Rows):
    def set_epoch(self, epoch: int) -> None:
        self.scale = 1 / (1 + epoch)


class Stream(data.IterableDataset):
    def __init__(self, rows: Rows, first: int = 0, stride: int = 1) -> None:
        self.rows, self.indices = rows, range(first, len(rows), stride)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self.rows[index] for index in self.indices)


class StatefulStream(Stream):
    position = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while self.position < len(self.rows):
            self.position += 1
            yield self.rows[self.position - 1]
        self.position = 0

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def build_dataset(choices: Choices, rank: int, ranks: int) -> Any:
    match choices.get("data"):
        case "getitems":
            return RowsAtOnce(choices)
        case "set_epoch":
            return RowsOfEpoch(choices)
        case "subset_by_rank":
            return data.Subset(Rows(choices), range(rank, SIZE, ranks))
        case "stream" | "unseeded_stream":
            return Stream(Rows(choices))
        case "stateful_stream":
            return StatefulStream(Rows(choices))
        case "stream_by_rank":
            return Stream(Rows(choices), rank, ranks)
    return Rows(choices)


def build_sampler(name: str, dataset: Any, rank: int, ranks: int) -> Any:
    generator, indices = torch.Generator().manual_seed(5), list(range(len(dataset)))
    order: Any
    match name:
        case "uneven":
            return [part for part in (indices[:3], indices[3:12], indices[12:]) if part]
        case "own_generator":
            order = data.RandomSampler(dataset, generator=generator)
        case "weighted":
            weights = [1.0 + index % 3 for index in indices]
            order = data.WeightedRandomSampler(weights, len(dataset), generator=generator)
        case "distributed":
            order = data.DistributedSampler(dataset, ranks, rank, shuffle=False)
        case _:
            order = indices[rank::ranks]
    return data.BatchSampler(order, BATCH_SIZE, drop_last=False)


@dataclass
class Fields:
    x: torch.Tensor
    tokens: torch.Tensor
    label: torch.Tensor
    partial: torch.Tensor

    def __getitem__(self, name: str) -> torch.Tensor:
        return getattr(self, name)


def collate(kind: str | None, rows: list[dict[str, Any]]) -> Any:
    if kind == "drops_rows":
        rows = [row for row in rows if not row["is_odd"]]
    if kind == "adds_rows":
        rows = [*rows, *({**row, "x": -row["x"]} for row in rows if row["is_odd"])]
    labels = [row.pop("label") if kind == "changes_samples" else row["label"] for row in rows]
    batch = {
        "x": pad_sequence([row["x"] for row in rows], True),
        "tokens": pad_sequence([row["tokens"] for row in rows], True, IGNORED),
        "label": torch.stack(labels),
        "partial": torch.stack([row["partial"] for row in rows]),
    }
    if kind == "pads_further":
        batch["x"] = F.pad(batch["x"], (0, 0, 0, 2))
        batch["tokens"] = F.pad(batch["tokens"], (0, 2), value=IGNORED)
    return Fields(**batch) if kind == "dataclass" else batch
