"""Datasets and batches for fine-tuning, with one example in a row or several packed together."""

import bisect
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from .mixture import IGNORED
from .ragged import Ragged, pad


def pack(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Longest first, each into the fullest row that still has room."""
    rows: list[list[int]] = []
    room: list[tuple[int, int]] = []
    for index in np.argsort(-lengths, kind="stable").tolist():
        place = bisect.bisect_left(room, (lengths[index], 0))
        if place == len(room):
            left, row = capacity, len(rows)
            rows.append([])
        else:
            left, row = room.pop(place)
        rows[row].append(index)
        bisect.insort(room, (left - lengths[index], row))
    return rows


class Examples(Dataset):
    """Each sample is a row of the batch, made of one or more examples."""

    def __init__(
        self,
        inputs: Ragged,
        targets: Ragged,
        chosen: np.ndarray,
        capacity: int | None,
        fingerprint: str,
    ) -> None:
        self.inputs, self.targets, self.fingerprint = inputs, targets, fingerprint
        self.rows = [[index] for index in chosen.tolist()]
        if capacity:
            self.rows = [chosen[row].tolist() for row in pack(inputs.lengths[chosen], capacity)]
        self.lengths = np.array([inputs.lengths[row].sum() for row in self.rows])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        row = self.rows[index]
        return {
            "input_ids": np.concatenate([self.inputs[example] for example in row]),
            "targets": np.concatenate([self.targets[example] for example in row]),
            "position_ids": np.concatenate(
                [np.arange(self.inputs.lengths[example]) for example in row]
            ),
        }


class JoinedExamples(ConcatDataset):
    """Those of several sources, laid end to end."""

    def __init__(self, parts: list[Examples], fingerprint: str) -> None:
        super().__init__(parts)
        self.lengths = np.concatenate([part.lengths for part in parts])
        self.fingerprint = fingerprint


@dataclass
class PadExamples:
    """Padding follows the text, where causal attention never sees it, so it needs no mask."""

    padding: int
    is_packed: bool

    def __call__(self, samples: list[dict[str, np.ndarray]]) -> dict[str, torch.Tensor]:
        fills = {"input_ids": self.padding, "targets": IGNORED}
        if self.is_packed:
            fills["position_ids"] = 0
        return {
            name: pad([sample[name] for sample in samples], fill) for name, fill in fills.items()
        }
