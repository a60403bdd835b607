"""Refuse ranks that call different sharded blocks, which would mix up their weights."""

import torch

from ..distributed.world import World
from ..errors import TrainerError


class CallOrder:
    """Each call is compared over the ranks before it is made, until the calls keep to one pattern.

    From then on they are compared only after each pass. That saves a message for each block, but
    comes too late to keep a collective from failing.
    """

    STEADY_AFTER = 8
    """Micro-batches in a row with the same calls."""

    def __init__(self, world: World, has_blocks: bool = False) -> None:
        self.world = world
        self._has_blocks = self._checks_each_call = has_blocks
        self._digest = 0
        self._calls: list[int] = []
        self._pattern: list[int] = []
        self._repeats = 0
        self._unread: torch.Tensor | None = None
        """The comparison of the last pass, which is still on the device."""

    def note(self, number: int) -> None:
        self._digest = (self._digest * 31 + number + 1) % 1_000_003
        self._calls.append(number)
        if self._checks_each_call:
            self._refuse_difference(*self.world.max([self._digest, -self._digest]))

    def end_micro_batch(self) -> None:
        self.note(0)
        self._repeats = self._repeats + 1 if self._calls == self._pattern else 1
        self._pattern, self._calls = self._calls, []

    def end_pass(self) -> None:
        """Queue the comparison of the pass's calls. `check_passes` reads it."""
        if self.world.size > 1:
            self._unread = self.world.max_on_device([self._digest, -self._digest])
        self._checks_each_call = self._has_blocks and self._repeats < self.STEADY_AFTER

    def check_passes(self) -> None:
        """This waits for the device. The digest covers all passes so far."""
        unread, self._unread = self._unread, None
        if unread is not None:
            self._refuse_difference(*unread.tolist())

    def forget_pattern(self) -> None:
        self._repeats = 0
        self._checks_each_call = self._has_blocks

    def _refuse_difference(self, highest: float, negated_lowest: float) -> None:
        if highest != -negated_lowest:
            self._checks_each_call = False  # The ranks are out of step, so no message may follow.
            raise TrainerError(
                "The ranks called different blocks of the model, as happens with LayerDrop or a "
                "generation that ends at different lengths. But a sharded block needs all of them "
                "at once. Let all ranks make the same calls, name larger units with --blocks, or "
                "use --blocks none."
            )
