"""What a run's folder says of its past, and the launches that would take those steps again."""

from dataclasses import dataclass
from typing import Any

from ..checkpoint.directory import steps_in
from ..checkpoint.format import folder_name
from ..errors import TrainerError
from ..messages import notice
from ..run import metrics_file
from ..run.contents import read_info
from ..run.history import Phase, phases_of
from ..store.path import Location, locate

Row = dict[str, Any]


@dataclass(frozen=True)
class Leg:
    """One launch. It takes the steps of one phase, up to `last_step`."""

    phase: Phase
    last_step: int


@dataclass
class Past:
    """It is read once, as the run may be live."""

    folder: Location
    phases: list[Phase]
    checkpoints: dict[int, Location]
    """By step. Those of a branch's parents are among them."""
    logged_steps: list[int]
    last_step: int | None
    """None unless its last launch has ended in good order."""
    initial_weights: str | None

    @classmethod
    def of(cls, folder: Location) -> "Past":
        phases, info = phases_of(folder), read_info(folder)
        if not phases or not info:
            raise TrainerError(f"{folder} is not a run's folder, which has a run.json.")
        rows = metrics_file.read_rows(folder / "metrics.jsonl")
        logged_steps = [row["step"] for row in rows if "train/loss" in row]
        last_step = info.get("stopped_at", info.get("finished", {}).get("step"))
        initial_weights = phases[0].initial_weights or phases[0].settings.get("init_from")
        return cls(folder, phases, _checkpoints(folder), logged_steps, last_step, initial_weights)

    def require_step(self, step: int, flag: str) -> None:
        if step < 1:
            raise TrainerError(f"{flag} counts steps from 1, so it cannot be {step}.")
        if self.last_step is not None and step > self.last_step:
            raise TrainerError(
                f"{flag} is {step}, but {self.folder} ends at step {self.last_step}."
            )
        known = max([0, *self.logged_steps, *self.checkpoints])
        if step > known:
            notice(f"the run has logged and saved nothing after step {known}.")

    def start_for(self, step: int) -> int:
        """The last step up to this one whose weights are at hand. 0 is the run's start."""
        return max((each for each in self.checkpoints if each <= step), default=0)

    def legs(self, start: int, end: int) -> list[Leg]:
        ends = [*(phase.after_step for phase in self.phases[1:]), end]
        return [
            Leg(phase, min(end, last))
            for phase, last in zip(self.phases, ends, strict=True)
            if last > start and phase.after_step < end
        ]

    def rows(self, start: int, end: int) -> dict[int, Row]:
        """Of training, by step."""
        rows = metrics_file.read_rows(self.folder / "metrics.jsonl")
        return {r["step"]: r for r in rows if "train/loss" in r and start < r["step"] <= end}


def _checkpoints(folder: Location) -> dict[int, Location]:
    own = steps_in(folder / "checkpoints")
    found = {step: folder / "checkpoints" / folder_name(step) for step in own}
    parent = read_info(folder).get("parent")
    if parent and read_info(place := locate(parent["folder"])).get("id") == parent["id"]:
        inherited = _checkpoints(place).items()
        found = {step: path for step, path in inherited if step <= parent["step"]} | found
    return found
