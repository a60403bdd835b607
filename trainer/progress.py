"""Where a run stands. It is the same on every rank, so a checkpoint holds it once."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol, TypedDict

from .errors import TrainerError
from .messages import warn


class Position(Protocol):
    """What a user's code sees of the step in hand. The trainer itself is this."""

    step: int
    epoch: int
    is_finishing: bool


class StepEnd(TypedDict):
    """What the loop needs to end a step, also in a later launch."""

    updated: list[str]
    ends_epoch: bool
    finishes: bool


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    batches_in_epoch: int = 0
    stream_state: Any = None
    """A stream's position as JSON, or a function that gives it and that all ranks call together."""
    step_offset: int = 0
    """How many more steps there have been than this place in the data implies, after --new_data."""
    skipped_steps: int = 0
    bad_steps_in_a_row: int = 0
    best_step: int | None = None
    best_value: float | None = None
    permanent_steps: list[int] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    """The latest value of everything logged."""
    before_evaluation: StepEnd | None = None
    """While the step awaits its evaluation: what the loop needs to go on from there."""

    def count_skipped_step(
        self, reason: str, limit: int, routine: bool, part: str, replay_command: str
    ) -> None:
        """A routine skip is fp16 finding its loss scale, which is no reason to abort.

        `part` names the update that was skipped, if another one was applied.
        """
        self.skipped_steps += not part
        self.bad_steps_in_a_row += not routine
        what = f"{part} of step {self.step}" if part else f"step {self.step}"
        advice = "" if routine else f" To see its samples: {replay_command}"
        warn(f"{what} was skipped and changed nothing: {reason}.{advice}")
        if self.bad_steps_in_a_row >= limit:
            raise TrainerError(
                f"{self.bad_steps_in_a_row} steps in a row were skipped, the last because "
                f"{reason}. Look for NaN or missing targets in the data, lower --learning_rate, "
                "or raise --max_bad_steps."
            )

    def consider_best(self, value: float, mode: str) -> None:
        if is_better(value, self.best_value, mode):
            self.best_step, self.best_value = self.step, value

    def forget_best(self) -> None:
        """Look for a new best. The old one's checkpoint is kept."""
        self.permanent_steps += [self.best_step] if self.best_step else []
        self.best_step = self.best_value = None

    def result(self) -> dict[str, float]:
        if self.best_step is None or self.best_value is None:
            return dict(self.metrics)
        return {**self.metrics, "best/step": self.best_step, "best/value": self.best_value}

    def state_dict(self) -> dict[str, Any]:
        position = self.stream_state() if callable(self.stream_state) else self.stream_state
        return asdict(replace(self, stream_state=position))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def is_better(value: float, best: float | None, mode: str) -> bool:
    if not math.isfinite(value):
        return False
    return best is None or (value < best if mode == "min" else value > best)
