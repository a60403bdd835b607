"""Windows of tokens from several sources, in an order that takes no memory to hold."""

import bisect
import hashlib
import math
import operator
from typing import Any

import numpy as np
import torch

from .corpus import Tokens

IGNORED = -100
"""A target that adds nothing to the loss."""


class TokenWindows:
    """Sample i begins at token i of the sources laid end to end. A sampler picks the i."""

    def __init__(self, sources: list[Tokens], context: int, fingerprint: str) -> None:
        self.sources, self.context, self.fingerprint = sources, context, fingerprint
        self.edges = np.cumsum([0, *map(len, sources)])

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def lengths(self) -> np.ndarray:
        return np.broadcast_to(self.context, len(self))

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {name: value[0] for name, value in self.__getitems__([index]).items()}

    def __getitems__(self, indices: Any) -> dict[str, torch.Tensor]:
        sources = np.searchsorted(self.edges, indices, side="right") - 1
        maps = {source: self.sources[source].map() for source in set(sources)}
        rows = np.full((len(indices), self.context + 1), IGNORED, np.int64)
        for row, index, source in zip(rows, indices, sources, strict=True):
            tokens = maps[source][index - self.edges[source] :][: self.context + 1]
            row[: len(tokens)] = tokens
        tokens = torch.from_numpy(rows)
        return {
            "input_ids": tokens[:, :-1].clamp(min=0),
            "targets": tokens[:, 1:].contiguous(),
            "source": torch.from_numpy(sources),
        }


class TiledWindows:
    """Windows side by side, so that each token after a source's first is a target exactly once."""

    def __init__(self, sources: list[Tokens], context: int) -> None:
        self.windows = TokenWindows(sources, context, "")
        edges = self.windows.edges
        self.starts = np.concatenate(
            [np.arange(a, b - 1, context) for a, b in zip(edges, edges[1:], strict=False)]
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self.windows[self.starts[index]]

    def __getitems__(self, indices: list[int]) -> dict[str, torch.Tensor]:
        return self.windows.__getitems__(self.starts[indices])


class Mixture:
    """The samples of any step, worked out from its number alone.

    Each source is read in passes that cover it once, in shuffled order. `counts` are the samples
    in a pass over each. `sizes` and `weights` say, by the step from which they hold, the global
    batch size and each source's share. An index counts through the sources laid end to end.
    """

    def __init__(
        self, counts: list[int], sizes: dict[int, int], weights: dict[int, list[float]], seed: int
    ) -> None:
        self.counts, self.seed = counts, seed
        self.phases: list[tuple[int, int, np.ndarray]] = []
        size, shares = sizes[1], weights[1]
        for start in sorted({*sizes, *weights}):
            size, shares = sizes.get(start, size), weights.get(start, shares)
            self.phases.append((start, size, np.asarray(shares, np.float64)))

    def batch(self, step: int) -> list[int]:
        before, after = self._drawn(step - 1), self._drawn(step)
        return [
            self._sample(source, draw)
            for source in range(len(self.counts))
            for draw in range(before[source], after[source])
        ]

    def steps_without_repeats(self) -> int:
        """How many steps there are before a source would begin its second pass."""

        def repeats(steps: int) -> bool:
            return any(map(operator.gt, self._drawn(steps), self.counts))

        return bisect.bisect(range(sum(self.counts) + 1), False, key=repeats) - 1

    def _drawn(self, steps: int) -> list[int]:
        """How many samples each source has given in the first `steps` steps."""
        drawn = [0] * len(self.counts)
        ends = [start - 1 for start, _, _ in self.phases[1:]] + [steps]
        for (start, size, weights), end in zip(self.phases, ends, strict=True):
            left = size * max(0, min(end, steps) - start + 1)
            # Each source takes its share of what the earlier ones left, so no count ever falls.
            for source, weight in enumerate(weights):
                taken = round(left * (weight / weights[source:].sum())) if weight else 0
                drawn[source] += taken
                left -= taken
        return drawn

    def _sample(self, source: int, draw: int) -> int:
        count = self.counts[source]
        lap, place = divmod(draw, count)
        key = hashlib.blake2b(f"{self.seed} {source} {lap}".encode(), digest_size=40).digest()
        shift, *keys = (int.from_bytes(key[at : at + 8], "little") for at in range(0, 40, 8))
        return self._index(source, _permuted(place, count, keys), shift)

    def _index(self, source: int, place: int, shift: int) -> int:
        """`shift` is a random number that belongs to the pass."""
        return sum(self.counts[:source]) + place


class WindowMixture(Mixture):
    def __init__(
        self,
        windows: TokenWindows,
        sizes: dict[int, int],
        weights: dict[int, list[float]],
        seed: int,
    ) -> None:
        counts = [(len(source) - 1) // windows.context for source in windows.sources]
        super().__init__(counts, sizes, weights, seed)
        self.windows = windows

    def _index(self, source: int, place: int, shift: int) -> int:
        context = self.windows.context
        # Each pass has its own shift, so it cuts the text in other places.
        start = place * context + shift % context
        latest = len(self.windows.sources[source]) - context - 1
        return int(self.windows.edges[source]) + min(start, latest)


def _permuted(place: int, count: int, keys: list[int]) -> int:
    """A keyed shuffle of range(count), one element at a time: a Feistel network, cycle-walked."""
    bits = math.ceil(max(2, count.bit_length()) / 2)
    mask = (1 << bits) - 1
    while True:
        left, right = place >> bits, place & mask
        for key in keys:
            mixed = ((right ^ key) * 0x9E3779B97F4A7C15) & (2**64 - 1)
            left, right = right, left ^ (((mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9 >> 32) & mask)
        place = left << bits | right
        if place < count:
            return place
