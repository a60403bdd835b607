"""Refuse ranks that call different sharded blocks, which would mix up their weights."""

from collections.abc import Sequence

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

    def note(self, number: int) -> None:
        self._digest = (self._digest * 31 + number + 1) % 1_000_003
        self._calls.append(number)
        if self._checks_each_call:
            self._compare([])

    def end_micro_batch(self) -> None:
        self.note(0)
        self._repeats = self._repeats + 1 if self._calls == self._pattern else 1
        self._pattern, self._calls = self._calls, []

    def end_pass(self, flags: Sequence[bool]) -> list[bool]:
        """Compare the pass's calls. The same message tells whether any rank has set each flag."""
        answers = self._compare(flags)
        self._checks_each_call = self._has_blocks and self._repeats < self.STEADY_AFTER
        return answers

    def forget_pattern(self) -> None:
        self._repeats = 0
        self._checks_each_call = self._has_blocks

    def _compare(self, flags: Sequence[bool]) -> list[bool]:
        *maxima, highest, negated_lowest = self.world.max([*flags, self._digest, -self._digest])
        if highest != -negated_lowest:
            self._checks_each_call = False  # The ranks are out of step, so no message may follow.
            raise TrainerError(
                "The ranks called different blocks of the model, as happens with LayerDrop or a "
                "generation that ends at different lengths. But a sharded block needs all of them "
                "at once. Let all ranks make the same calls, name larger units with --blocks, or "
                "use --blocks none."
            )
        return list(map(bool, maxima))
