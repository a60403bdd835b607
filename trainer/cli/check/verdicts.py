"""Which of check mode's runs are compared, and the verdict and likely cause for each pair."""

from collections.abc import Iterable
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import NamedTuple

from .draws import EVALUATION
from .gaps import Gap, exact_gaps, gaps_within_rounding
from .record import Record
from .runs import DETERMINISTIC_RUNS


class Verdict(StrEnum):
    SAME = "same"
    DIFFERS = "DIFFERS"
    KNOWN_LIMIT = "known limit"
    REFUSED = "refused"
    NOT_CHECKED = "not checked"
    FAILED = "FAILED"


class Row(NamedTuple):
    verdict: Verdict
    detail: str = ""
    cause: str = ""
    """A row that has one makes the check fail."""
    gaps: tuple[Gap, ...] = ()


class _Varied(Enum):
    """What sets a run apart from its reference."""

    NOTHING = auto()
    SPLIT = auto()
    SPLIT_WITH_BATCH_NORM = auto()
    RESUME = auto()
    RANKS = auto()
    RANKS_AND_SPLIT = auto()
    DETERMINISTIC_RANKS = auto()


_EXACT = (_Varied.NOTHING, _Varied.RESUME, _Varied.DETERMINISTIC_RANKS)
_SPLIT = "micro-batches"
_LOSS_DEPENDS_ON_SPLIT = (
    "the loss is not a mean over what loss_weight counts. For a mean over tokens, or over the rows "
    "that the collator keeps, return their number from loss_weight. Or the loss couples samples, "
    "and needs backward_joint or --per_micro_batch_loss. Or padding is not masked, or each forward "
    "pass changes a buffer."
)


class _Comparison(NamedTuple):
    title: str
    varied: _Varied
    run: str
    reference: str


def compare_runs(folder: Path, backends: dict[str, str], syncs_batch_norm: bool) -> dict[str, Row]:
    """The table's rows by title. `backends` has a title for each backend's run on two ranks."""
    one = Record.load(folder, "one")
    repeats = not _too_large(exact_gaps(Record.load(folder, "again"), one))
    drift = exact_gaps(Record.load(folder, "rounded"), one)

    rows = {}
    for comparison in _comparisons(Record.load(folder, "whole"), backends, syncs_batch_norm):
        run = Record.load(folder, comparison.run)
        reference = Record.load(folder, comparison.reference)
        rows[comparison.title] = _compare(comparison.varied, run, reference, repeats, drift)
    rows[_SPLIT] = _with_the_audit(rows[_SPLIT], Record.load(folder, "audited"))
    return rows


def _with_the_audit(row: Row, audited: Record) -> Row:
    """The row for micro-batches must agree with what the user's own run will do."""
    if audited.fault and not row.cause:
        return Row(Verdict.DIFFERS, "the audit of the loss refuses it", audited.fault)
    if audited.is_per_micro_batch and row.cause == _LOSS_DEPENDS_ON_SPLIT:
        return Row(Verdict.KNOWN_LIMIT, "the loss is declared to depend on them", gaps=row.gaps)
    return row


def _comparisons(
    whole: Record, backends: dict[str, str], syncs_batch_norm: bool
) -> list[_Comparison]:
    found = [_Comparison("one process, run twice", _Varied.NOTHING, "again", "one")]
    if whole.has_noise:
        found.append(_Comparison(_SPLIT, _Varied.SPLIT, "noiseless", "whole-noiseless"))
    else:
        found.append(_Comparison(_SPLIT, _Varied.SPLIT, "one", "whole"))
    if whole.batch_norms and not syncs_batch_norm:
        title = "BatchNorm in micro-batches"
        found.append(
            _Comparison(title, _Varied.SPLIT_WITH_BATCH_NORM, "batch-norm", "whole-batch-norm")
        )
    found.append(_Comparison("stop and resume", _Varied.RESUME, "resumed", "one"))
    for name, backend in backends.items():
        title = f"{backend}, 2 ranks"
        if whole.batch_norms and syncs_batch_norm:
            found.append(_Comparison(title, _Varied.RANKS_AND_SPLIT, name, "whole-batch-norm"))
        else:
            found.append(_Comparison(title, _Varied.RANKS, name, "one"))
    if backends:
        for name, backend in DETERMINISTIC_RUNS.items():
            title = f"--deterministic, {backend}"
            found.append(_Comparison(title, _Varied.DETERMINISTIC_RANKS, name, "deterministic"))
    return found


def _compare(
    varied: _Varied, run: Record, reference: Record, repeats: bool, drift: list[Gap]
) -> Row:
    """`repeats`: whether the program gives the same bits when it is simply run twice."""
    if run.crash:
        return Row(Verdict.FAILED, "with an error", run.crash)
    if run.fault:
        return Row(Verdict.DIFFERS, "an audit refuses it", run.fault)
    if run.refusal:
        return Row(Verdict.REFUSED, run.refusal)
    if reference.refusal:
        return Row(Verdict.NOT_CHECKED, f"the run to compare with failed: {reference.refusal}")
    if varied is not _Varied.NOTHING and not repeats:
        return Row(Verdict.NOT_CHECKED, "two runs in one process already differ")

    if varied in _EXACT:
        gaps = tuple(exact_gaps(run, reference))
    else:
        gaps = tuple(gaps_within_rounding(run, reference, drift))
    if not _too_large(gaps):
        return Row(Verdict.SAME, gaps=gaps)
    return _explain(varied, run, reference, gaps)


def _explain(varied: _Varied, run: Record, reference: Record, gaps: tuple[Gap, ...]) -> Row:
    """The row for two runs that differ."""
    large = _too_large(gaps)
    in_training = [gap for gap in large if not gap.name.startswith("eval/")]

    # Only a reference on whole batches has `draws`. An evaluation's cannot change the training.
    draws = reference.draws - {EVALUATION} if in_training else reference.draws
    if draws:
        parts = " and ".join(sorted(draws))
        detail = f"the random numbers of {parts} depend on the micro-batch size"
        return Row(Verdict.NOT_CHECKED, detail)

    # Each rank's BatchNorm sees only that rank's micro-batches, and rank 0's statistics are kept.
    if varied is _Varied.RANKS and reference.batch_norms:
        in_training = [gap for gap in in_training if not _is_statistic(gap, reference)]
        if not in_training:
            detail = "same weights, but rank 0's BatchNorm statistics, so evaluation is not checked"
            return Row(Verdict.KNOWN_LIMIT, detail, gaps=gaps)

    first = (in_training or large)[0]
    detail = f"at {first.place}, by {first.size:.1e}"
    if varied is _Varied.SPLIT_WITH_BATCH_NORM:
        cause = "BatchNorm, whose statistics depend on the micro-batch. Leave its size unset."
        return Row(Verdict.KNOWN_LIMIT, detail, cause, gaps)
    same_batches = run.batch_hashes == reference.batch_hashes
    cause = _likely_cause(varied, same_batches, only_in_evaluation=not in_training)
    return Row(Verdict.DIFFERS, detail, cause, gaps)


def _likely_cause(varied: _Varied, same_batches: bool, only_in_evaluation: bool) -> str:
    if varied in (_Varied.SPLIT, _Varied.RANKS_AND_SPLIT):
        if only_in_evaluation:
            return "eval_loop averages over batches. Pass per-sample values through self.gather."
        return _LOSS_DEPENDS_ON_SPLIT
    # In all other rows, both runs must have loaded the same micro-batches.
    if not same_batches:
        return (
            "the batches differ, so the dataset or collator has an unseeded generator, or one of "
            "its own. Draw from the global ones (random, np.random, torch), which are seeded."
        )
    if varied is _Varied.NOTHING:
        return "the model or training_step has an unseeded generator, or state that outlives a run."
    if varied is _Varied.RESUME:
        return "the task keeps state from step to step. Return it from task_state or a callback."
    if varied is _Varied.DETERMINISTIC_RANKS:
        return (
            "the program depends on the rank, or rounds differently on a shard than on the whole."
        )
    if only_in_evaluation:
        return "eval_loop sees only its own rank's batches. Pass its outputs through self.gather."
    return "training_step depends on the rank, or keeps state from one micro-batch to the next."


def _too_large(gaps: Iterable[Gap]) -> list[Gap]:
    return [gap for gap in gaps if gap.is_too_large]


def _is_statistic(gap: Gap, record: Record) -> bool:
    """Whether the gap is in a buffer of one of the record's BatchNorm layers."""
    module_name = gap.name.rpartition(".")[0]
    return gap.kind == "buffer" and module_name in record.batch_norms
