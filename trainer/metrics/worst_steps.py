"""The steps with the highest loss and gradient norm since the last row, which a mean would hide."""

import math
from collections import defaultdict
from typing import Any

from ..distributed.world import World

LossPart = tuple[int, str, float, float]
"""Of one micro-batch: its step, the loss's name, its weighted total and its weight."""


class WorstSteps:
    def __init__(self, world: World) -> None:
        self._world = world
        self.own_losses: list[LossPart] = []
        """The ranks exchange these only for a row or a save, so that a step needs no message."""
        self.norms: list[tuple[int, float]] = []
        self._values: dict[str, float] = {}

    def _note(self, name: str, value: float, step: int) -> None:
        if value > self._values.get(f"worst_{name}", -math.inf):
            self._values |= {f"worst_{name}": value, f"worst_{name}_step": step}

    def note_dropped(self, step: int) -> None:
        self._values["last_dropped_step"] = step

    def reduce(self, shares: list[list[LossPart]]) -> None:
        """`shares` are all ranks' `own_losses`. `fsum` gives the same bits in any order."""
        parts: dict[tuple[int, str], list[tuple[float, float]]] = defaultdict(list)
        for share in shares:
            for step, name, total, weight in share:
                parts[step, name].append((total, weight))
        losses: dict[int, float] = defaultdict(float)
        for (step, _), own in sorted(parts.items()):
            totals, weights = zip(*own, strict=True)
            if any(weights):
                losses[step] += math.fsum(totals) / math.fsum(weights)
        for step, loss in losses.items():
            self._note("loss", loss, step)
        for step, norm in self.norms:
            self._note("grad_norm", norm, step)
        self.own_losses, self.norms = [], []

    def take(self) -> dict[str, float]:
        values, self._values = self._values, {}
        return dict(sorted(values.items()))

    def state_dict(self) -> dict[str, Any]:
        self.reduce(self._world.all_gather(self.own_losses))
        return dict(sorted(self._values.items()))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._values = dict(state)
