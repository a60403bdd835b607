"""A run's phases: the stretches of steps that were taken with the same settings and data.

run.json lists them, so that any step can be taken again, also once its checkpoints are gone.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ..checkpoint.format import Checkpoint
from ..checkpoint.weights_file import settings_beside
from ..config import TrainConfig, stored_settings, traits_of
from ..store.path import Location
from .contents import read_info
from .find_weights import peek_checkpoint
from .inheritance import is_same_value


@dataclass(frozen=True)
class Phase:
    after_step: int
    settings: dict[str, Any]
    dataset: dict[str, Any] | None = None
    """Its fingerprint."""
    threads: int | None = None
    """None marks a phase that is only assumed, as its run was begun without this record."""
    follows_ranks: bool = False
    """Whether the micro-batch size was only each rank's share of the batch."""
    has_new_data: bool = False
    initial_weights: str | None = None
    """The very checkpoint or file that --init_from led to."""


def phases_of(run: Location) -> list[Phase]:
    """Empty if there is no run."""
    if recorded := read_info(run).get("history"):
        return [Phase(**each) for each in recorded]
    if checkpoint := peek_checkpoint(run):
        return [assumed_from(checkpoint)]
    settings = settings_beside(run)
    return [Phase(0, settings)] if settings else []


def assumed_from(checkpoint: Checkpoint) -> Phase:
    return Phase(0, checkpoint.settings, checkpoint.state["dataset"])


def phase_of_step(phases: list[Phase], step: int) -> Phase:
    return [phases[0], *(phase for phase in phases if phase.after_step < step)][-1]


def continued(phases: list[Phase], new: Phase, config: TrainConfig) -> list[dict[str, Any]]:
    """For run.json. Steps after the new phase's start were never saved, and no longer count."""
    kept = [phase for phase in phases if phase.after_step < new.after_step]
    # A branch's first launch may have ended at the very step at which it began.
    had_new_data = any(each.has_new_data for each in phases if each.after_step == new.after_step)
    new = replace(new, has_new_data=new.has_new_data or had_new_data)
    if not kept or new.has_new_data or not _has_same_settings(kept[-1], config):
        kept.append(new)
    return [asdict(phase) for phase in kept]


def _has_same_settings(phase: Phase, config: TrainConfig) -> bool:
    now, traits = stored_settings(config), traits_of(type(config))
    names = (name for name in now if not traits[name].is_per_machine)
    return all(is_same_value(phase.settings.get(name), now[name]) for name in names)
