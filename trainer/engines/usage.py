"""Which parameters a step has used. Engines reduce zeros for the others, which must not move."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from ..errors import TrainerError
from ..torch_internals import set_backward_priority

_BEFORE_ANY_OPERATION = 2**62


class GradientUsage:
    def __init__(self, is_padding: Callable[[], bool]) -> None:
        self.used: set[str] = set()
        """Those that a micro-batch with weight has given a gradient on this rank, in this step."""
        self.arrivals: Counter[str] = Counter()
        """How often a backward pass has reached each."""
        self.repeated: set[str] = set()
        """Those that have got several real gradients in one pass, from nested backward passes."""
        self._real: set[str] = set()
        self.zeros: dict[str, torch.Tensor] = {}
        """Gradients that the engine itself has made up."""
        self.passes_interleave = False
        """As in a pipeline, where a gradient cannot be traced to its micro-batch."""
        self.before_each: Callable[[str, Any], None] | None = None
        self._is_padding = is_padding
        self._accumulators: dict[str, Any] = {}
        self._places: dict[str, int] = {}

    def watch(self, name: str, parameter: torch.Tensor) -> None:
        """Call it again whenever the parameter may have a new accumulator, as after `set_`."""
        if not parameter.requires_grad:
            return
        with torch.enable_grad():
            node = get_gradient_edge(parameter).node
        if node is self._accumulators.get(name):
            return
        self._accumulators[name] = node
        # torch gives all accumulators one priority, and breaks ties by what else is waiting. That
        # differs between ranks, and ZeRO pairs up gradients in their order of arrival.
        place = self._places.setdefault(name, len(self._places))
        set_backward_priority(node, _BEFORE_ANY_OPERATION + place)
        # The hook is on the node, since torch 2.9 can lose one on the tensor under checkpointing.
        node.register_hook(partial(self._note, name))
        if self.before_each:
            node.register_prehook(partial(self.before_each, name))

    def begin_micro_batch(self) -> None:
        self.arrivals.clear()
        self._real.clear()

    def is_current(self, name: str, parameter: torch.Tensor) -> bool:
        return get_gradient_edge(parameter).node is self._accumulators[name]

    def repeated_gradient(self, engine: str, otherwise: str) -> TrainerError:
        name = next((name for name, count in self.arrivals.items() if count > 1), otherwise)
        return TrainerError(
            f"{name} gets several gradients in one pass, as when a block is checkpointed twice, "
            f"and {engine} takes only one. Pass use_reentrant=False."
        )

    def _note(self, name: str, _: Any, gradients: tuple[torch.Tensor | None]) -> None:
        self.arrivals[name] += 1
        is_real = gradients[0] is not None and gradients[0] is not self.zeros.get(name)
        if is_real and not self.passes_interleave:
            if name in self._real:
                self.repeated.add(name)
            self._real.add(name)
        if is_real and (self.passes_interleave or not self._is_padding()):
            self.used.add(name)
