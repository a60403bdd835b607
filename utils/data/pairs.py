"""The dataset and the batches of preference training: a chosen and a rejected example each."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .packing import PadExamples
from .ragged import Ragged


class Pairs:
    """Pair n is made of the examples 2n and 2n + 1."""

    def __init__(self, inputs: Ragged, targets: Ragged, chosen: np.ndarray) -> None:
        self.inputs, self.targets = inputs, targets
        self.examples = np.stack([2 * chosen, 2 * chosen + 1], 1)
        self.lengths = inputs.lengths[self.examples].sum(1)
        self.reference = np.full((len(chosen), 2), np.nan, np.float32)
        """Each response's log-probability under the reference model, once that is known."""
        # Of these pairs alone, so that the held-out ones are recognised in a file of their own.
        digest = hashlib.sha256(inputs.lengths[self.examples].tobytes())
        for example in self.examples.flat:
            digest.update(inputs[example].tobytes() + targets[example].tobytes())
        self.fingerprint = digest.hexdigest()[:24]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        chosen, rejected = (
            {"input_ids": self.inputs[example], "targets": self.targets[example]}
            for example in self.examples[index]
        )
        return {"chosen": chosen, "rejected": rejected, "reference": self.reference[index]}


@dataclass
class PadPairs:
    padding: int

    def __call__(self, pairs: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        examples = [pair[side] for pair in pairs for side in ("chosen", "rejected")]
        reference = torch.from_numpy(np.stack([pair["reference"] for pair in pairs]))
        return {"reference": reference, **PadExamples(self.padding, is_packed=False)(examples)}
