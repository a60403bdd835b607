"""Compare two records of `--mode check`, and give the verdict and its likely cause."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .check_record import Record

SAME, DIFFERS, FAILED = "same", "DIFFERS", "FAILED"
KNOWN_LIMIT, REFUSED, NOT_CHECKED = "known limit", "refused", "not checked"

# Rounding is about 1e-7 of a weight and 1e-5 of a gradient or an update. A fault is far above.
_OF_WEIGHT, _OF_CHANGE = 2e-6, 1e-3
_OF_ADDED_ROUNDING = 10


@dataclass
class Comparison:
    title: str
    run: str
    reference: str

    @property
    def is_exact(self) -> bool:
        return self.run in ("again", "resumed")


class Gap(NamedTuple):
    kind: str
    """gradient, weight, buffer or metric."""
    name: str
    place: str
    size: float
    is_too_large: bool


class Row(NamedTuple):
    verdict: str
    detail: str = ""
    cause: str = ""
    gaps: tuple[Gap, ...] = ()


def compare(comparison: Comparison, load: Callable[[str], Record]) -> Row:
    run, reference = load(comparison.run), load(comparison.reference)
    if run.crash:
        return Row(FAILED, "with an error", run.crash)
    if run.refusal:
        return Row(REFUSED, run.refusal)
    if reference.refusal:
        return Row(NOT_CHECKED, f"the plain loop cannot run this program: {reference.refusal}")
    one = load("one")
    if comparison.run != "again" and any(g.is_too_large for g in _gaps(load("again"), one, None)):
        return Row(NOT_CHECKED, "two runs in one process already differ")
    drift = {gap.place: gap.size for gap in _gaps(load("rounded"), one, None)}
    gaps = tuple(_gaps(run, reference, None if comparison.is_exact else drift))
    large = [gap for gap in gaps if gap.is_too_large]
    if not large:
        return Row(SAME, gaps=gaps)

    is_split = comparison.reference.startswith("plain-")
    in_training = [gap for gap in large if not gap.name.startswith("eval/")]
    if is_split and (draws := reference.draws - ({"the evaluation"} if in_training else set())):
        parts = " and ".join(sorted(draws))
        return Row(NOT_CHECKED, f"the random numbers of {parts} depend on the micro-batch size")
    if reference.batch_norms and comparison.reference == "one" and not comparison.is_exact:
        in_training = [g for g in in_training if not _is_statistic(g, reference.batch_norms)]
        if not in_training:
            detail = "same weights, but rank 0's BatchNorm statistics, so evaluation is not checked"
            return Row(KNOWN_LIMIT, detail, gaps=gaps)
    first = (in_training or large)[0]
    detail = f"at {first.place}, by {first.size:.1e}"
    if comparison.run == "batch-norm":
        cause = "BatchNorm, whose statistics depend on the micro-batch. Use GroupNorm or LayerNorm."
        return Row(KNOWN_LIMIT, detail, cause, gaps)
    return Row(DIFFERS, detail, _likely_cause(comparison, run, reference, bool(in_training)), gaps)


def _gaps(run: Record, reference: Record, drift: dict[str, float] | None) -> Iterator[Gap]:
    """`drift` is how far added rounding moved each. Without it, any difference is too large."""

    def gap(kind: str, name: str, place: str, size: float, allowed: float) -> Gap:
        allowed = 0 if drift is None else allowed + _OF_ADDED_ROUNDING * drift.get(place, 0)
        return Gap(kind, name, place, size, not size <= allowed or size == math.inf)

    tensors = reference.tensors
    largest: dict[tuple[int, str], float] = defaultdict(float)
    for (step, _, kind), tensor in tensors.items():
        largest[step, kind] = max(largest[step, kind], _norm(tensor))
    for key in {**tensors, **run.tensors}:
        step, name, kind = key
        ours, theirs = run.tensors.get(key), tensors.get(key)
        scale = _norm(theirs)
        if kind.startswith("gradient"):  # one that is truly zero is all rounding, of the others
            allowed = _OF_CHANGE * scale + _OF_WEIGHT * largest[step, kind]
        else:
            start = tensors.get((0, name, kind))
            change = _distance(theirs, start)
            allowed = _OF_CHANGE * (scale if change == math.inf else change) + _OF_WEIGHT * scale
        what = f"buffer {name}" if kind == "buffer" else f"parameter {name}, {kind}"
        yield gap(kind.split()[0], name, f"step {step}, {what}", _distance(ours, theirs), allowed)
    for place, value in reference.metrics.items():
        if math.isfinite(value):
            size = abs(run.metrics.get(place, math.inf) - value) / max(1.0, abs(value))
            yield gap("metric", place.partition(", ")[2], place, size, _OF_CHANGE)


def _norm(tensor: torch.Tensor | None) -> float:
    return 0.0 if tensor is None else tensor.nan_to_num(0, 0, 0).double().norm().item()


def _distance(first: torch.Tensor | None, second: torch.Tensor | None) -> float:
    if first is None or second is None:
        return _norm(first) + _norm(second)
    if first.shape != second.shape or not torch.equal(first.isfinite(), second.isfinite()):
        return math.inf
    return _norm(first - second)


def _is_statistic(gap: Gap, batch_norms: list[str]) -> bool:
    return gap.kind == "buffer" and gap.name.rpartition(".")[0] in batch_norms


def _likely_cause(comparison: Comparison, run: Record, reference: Record, in_training: bool) -> str:
    is_split = comparison.reference.startswith("plain") and comparison.run != "whole"
    if not is_split and run.batches != reference.batches:
        return (
            "the batches differ, so the dataset or collator has an unseeded generator, or one of "
            "its own. Draw from the global ones (random, np.random, torch), which are seeded."
        )
    if comparison.run == "again":
        return "the model or training_step has an unseeded generator, or state that outlives a run."
    if comparison.run == "resumed":
        return "the task keeps state from step to step. Return it from task_state or a callback."
    if comparison.run == "whole":
        return "a fault in the library, as nothing was split. Please report it."
    if not in_training:
        if is_split:
            return "eval_loop averages over batches. Pass per-sample values through self.gather."
        return "eval_loop sees only its own rank's batches. Pass its outputs through self.gather."
    if is_split:
        return (
            "the loss is not a mean over what loss_weight counts. For a mean over tokens, return "
            "their number from loss_weight. Or the loss couples samples and needs backward_joint, "
            "padding is not masked, or each forward pass changes a buffer."
        )
    return "training_step depends on the rank, or keeps state from one micro-batch to the next."
