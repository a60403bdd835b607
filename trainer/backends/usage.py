"""Which parameters a step has used. Engines reduce zeros for the others, which must then rest."""

from collections import Counter
from collections.abc import Callable

import torch

from ..errors import TrainerError
from ..model.gradient_hooks import EngineHook


class GradientUsage:
    def __init__(self, is_padding: Callable[[], bool]) -> None:
        self.used: set[str] = set()
        """Those that a micro-batch with weight has given a gradient on this rank, in this step."""
        self.arrivals: Counter[str] = Counter()
        """How often a backward pass has reached each. Its engine clears this."""
        self.zeros: dict[str, torch.Tensor] = {}
        """Gradients that the engine itself has made up."""
        self.counts_padding = False
        self._is_padding = is_padding
        self._watched: set[str] = set()

    def watch(self, name: str, parameter: torch.Tensor) -> None:
        if name not in self._watched and parameter.requires_grad:
            self._watched.add(name)
            parameter.register_hook(EngineHook(self._note, name))

    def repeated_gradient(self, engine: str) -> TrainerError:
        return TrainerError(
            f"{self.arrivals.most_common(1)[0][0]} gets several gradients in one pass, as when a "
            f"block is checkpointed twice, and {engine} takes only one. Pass use_reentrant=False."
        )

    def _note(self, name: str, gradient: torch.Tensor | None) -> None:
        self.arrivals[name] += 1
        is_real = gradient is not None and gradient is not self.zeros.get(name)
        if is_real and (self.counts_padding or not self._is_padding()):
            self.used.add(name)
