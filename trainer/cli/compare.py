"""`samestep compare RUN RUN`: how two runs differ, and from which step."""

import math
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.directory import steps_in
from ..checkpoint.format import folder_name
from ..config import TrainConfig, stored_settings
from ..distributed.devices import CPU
from ..distributed.world import World
from ..errors import TrainerError
from ..metrics.curves import draw_curves
from ..redaction import hide_secrets
from ..run.find_weights import Weights, open_weights
from ..run.history import Phase, phase_of_step, phases_of
from ..run.metrics_file import read_rows
from ..store.path import Location, locate

_OF_THE_MACHINE = ("_per_second", "data_wait_share", "peak_memory_mb", "mfu", "padding_share")
_ROUNDING = 1e-4
_SHOWN_TENSORS = 8

Values = dict[tuple[int, str], tuple[float | None, int]]
"""By step and name: the value, and the step after which the steps that it covers begin."""


def compare(first: str, second: str, picture: Path) -> None:
    runs = [locate(first), locate(second)]
    histories = [phases_of(run) for run in runs]
    for run, phases in zip(runs, histories, strict=True):
        if not phases:
            raise TrainerError(f"There is no run in {run}. Name a run's folder.")
    labels = [f"{letter}: {hide_secrets(str(run))}" for letter, run in zip("AB", runs, strict=True)]
    print(*labels, sep="\n")
    sections = {
        "Settings": _settings(*histories),
        "Metrics": _metrics(*map(_values_of, runs)),
        "Weights": _weights(*runs),
    }
    for title, lines in sections.items():
        print(f"\n{title}", *(f"  {line}" for line in lines), sep="\n")
    rows = [read_rows(run / "metrics.jsonl") for run in runs]
    if draw_curves(dict(zip(labels, rows, strict=True)), picture):
        print(f"\nCurves: {picture}")


def _settings(first: list[Phase], second: list[Phase]) -> list[str]:
    """A run may have been resumed with other settings, so each difference has its first step."""
    unlisted = {"output_dir", "loggers"}
    starts = sorted({phase.after_step + 1 for phase in (*first, *second)})
    lines = []
    latest: dict[str, tuple[Any, Any]] = {}
    for step in starts:
        ours, theirs = (_described(phase_of_step(each, step)) for each in (first, second))
        when = f", from step {step}" if step > 1 else ""
        for name in sorted((ours.keys() | theirs.keys()) - unlisted):
            pair = (ours.get(name), theirs.get(name))
            if pair[0] != pair[1] and latest.get(name) != pair:
                lines.append(f"{name}: {pair[0]} in A, {pair[1]} in B{when}")
            latest[name] = pair
    return lines or ["They are the same."]


def _described(phase: Phase) -> dict[str, Any]:
    dataset = phase.dataset and f"{phase.dataset['samples']} samples, {phase.dataset['sha256'][:8]}"
    return stored_settings(TrainConfig()) | phase.settings | {"the train dataset": dataset}


def _values_of(run: Location) -> Values:
    values: Values = {}
    last_row_of_training = 0
    for row in read_rows(run / "metrics.jsonl"):
        step = row["step"]
        for name, value in row.items():
            if name not in ("step", "epoch") and not name.endswith((*_OF_THE_MACHINE, "_step")):
                # A mean of training can be compared only with one over the same steps.
                values[step, name] = (value, last_row_of_training * name.startswith("train/"))
        if "train/skipped_steps" in row:
            last_row_of_training = step
    return values


def _metrics(first: Values, second: Values) -> list[str]:
    shared = [key for key in first if key in second and first[key][1] == second[key][1]]
    if not shared:
        return ["They have logged no metric over the same steps."]
    shared.sort(key=lambda key: key[0])
    gaps = {key: _gap(first[key][0], second[key][0]) for key in shared}
    parting = next((key for key in shared if gaps[key] > _ROUNDING), None)
    rounding = next((key for key in shared if gaps[key] > 0), None)
    if rounding is None:
        return [f"They are exactly the same, up to step {shared[-1][0]}."]
    if parting is None:
        return [f"They differ only by rounding, from step {rounding[0]} up to {shared[-1][0]}."]

    step = parting[0]
    agreeing = max((each for each, _ in shared if each < step), default=None)
    lines = [
        f"They part at step {step}." + (f" At step {agreeing} they agree." if agreeing else "")
    ]
    for key in shared:
        if key[0] == step and gaps[key] > _ROUNDING:
            lines.append(f"{key[1]}: {_shown(first[key][0])} in A, {_shown(second[key][0])} in B")
    if rounding[0] < step:
        lines.append(f"They differ by rounding from step {rounding[0]} on.")
    return lines


def _gap(first: float | None, second: float | None) -> float:
    if first == second:
        return 0
    if first is None or second is None:  # The file has that for NaN.
        return math.inf
    return abs(first - second) / max(abs(first), abs(second))


def _shown(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.6g}"


def _weights(*runs: Location) -> list[str]:
    """At the last step that both have a checkpoint of, or else at each one's last."""
    shared = set.intersection(*(set(steps_in(run / "checkpoints")) for run in runs))
    places = [run / "checkpoints" / folder_name(max(shared)) if shared else run for run in runs]
    try:
        first, second = (open_weights(each, World(CPU), use_best=False) for each in places)
    except TrainerError as error:
        return [f"They cannot be compared. {error}"]
    when = f"step {first.step}" if shared else f"step {first.step} of A and {second.step} of B"
    shapes = first.shapes("model"), second.shapes("model")
    alike = [name for name in shapes[0] if shapes[0][name] == shapes[1].get(name)]
    others = sorted((shapes[0].keys() | shapes[1].keys()) - set(alike))

    gaps = {name: _distance(first, second, name) for name in alike}
    largest = sorted(filter(gaps.get, gaps), key=lambda name: -gaps[name])[:_SHOWN_TENSORS]
    lines = [f"At {when}, {len(alike)} tensors are exactly the same."]
    if largest:
        lines = [f"At {when}, these differ most, as a share of their size:"]
        lines += [f"{gaps[name]:.2e}  {name}" for name in largest]
    if others:
        lines.append(
            f"{len(others)} are in one run only or have other shapes, such as {others[0]}."
        )
    return lines


def _distance(first: Weights, second: Weights, name: str) -> float:
    ours, theirs = (each.read("model", name) for each in (first, second))
    if torch.equal(ours, theirs):
        return 0
    wide = torch.complex128 if ours.is_complex() else torch.float64
    ours, theirs = ours.to(wide), theirs.to(wide)
    return float((ours - theirs).norm() / torch.maximum(ours.norm(), theirs.norm()))
