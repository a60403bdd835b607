"""Copies of weights that will most likely never be read, kept out of the run's memory."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress

import torch

MOST_ELEMENTS = 2**25
_MOST_BYTES_IN_MEMORY = 2**22


class WeightCopies:
    """Of as many of the weights as the limit allows. Large ones go to a temporary file."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        self._places: dict[str, tuple[int, torch.Tensor]] = {}
        """Where each copy begins in the file, with an empty tensor of its shape and type."""
        room = MOST_ELEMENTS
        # A full disk must not stop a run that, like nearly all, needs no copy in the end.
        with suppress(OSError):
            for name, weight in sorted(weights.items(), key=lambda item: _priority(item[1])):
                if weight.numel() <= room:
                    room -= weight.numel()
                    start = self._file.tell()
                    self._file.write(_bytes_of(weight.detach().cpu().contiguous()))
                    self._file.flush()
                    self._places[name] = (start, torch.empty_like(weight, device="meta"))

    def names(self) -> set[str]:
        return set(self._places)

    def read(self, name: str, device: torch.device) -> torch.Tensor:
        start, like = self._places[name]
        copy = torch.empty(like.shape, dtype=like.dtype)
        self._file.seek(start)
        self._file.readinto(_bytes_of(copy))
        return copy.to(device)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


def _priority(weight: torch.Tensor) -> tuple[bool, int]:
    """Frozen weights come first, as they may be a teacher's, and then the smallest."""
    return weight.requires_grad, weight.numel()


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
