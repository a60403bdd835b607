"""Token sequences of different lengths, kept end to end in one file."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch


class Ragged:
    def __init__(self, folder: Path, name: str) -> None:
        self.lengths = np.load(folder / f"{name}-lengths.npy")
        self.values = np.fromfile(folder / f"{name}.bin", np.int32)
        self.starts = np.concatenate([[0], np.cumsum(self.lengths)])

    @staticmethod
    def write(
        folder: Path, name: str, sequences: Iterable[Sequence[int] | np.ndarray]
    ) -> np.ndarray:
        """Returns the lengths."""
        lengths = []
        with (folder / f"{name}.bin").open("wb") as file:
            for sequence in sequences:
                file.write(np.asarray(sequence, np.int32).tobytes())
                lengths.append(len(sequence))
        np.save(folder / f"{name}-lengths.npy", np.asarray(lengths, np.int64))
        return np.asarray(lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.starts[index] : self.starts[index + 1]]


def pad(sequences: Sequence[np.ndarray], value: int, left: bool = False) -> torch.Tensor:
    """A row for each sequence, as wide as the longest."""
    padded = np.full((len(sequences), max(1, *map(len, sequences))), value, np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        start = len(row) - len(sequence) if left else 0
        row[start : start + len(sequence)] = sequence
    return torch.from_numpy(padded)


def describe_lengths(lengths: np.ndarray, limit: int) -> str:
    return (
        f"lengths in tokens: median {np.median(lengths):.0f}, longest {lengths.max()}; "
        f"{(lengths >= limit).sum()} reach --max_length {limit}"
    )
