"""Run generated programs that vary the loss, the data and the optimizer, beside a plain loop."""

from collections import Counter
from pathlib import Path

from tests.programs.choices import PROGRAM_COUNT, words
from tests.programs.compare import BACKENDS
from tests.programs.wide.choices import command, draw, parse
from tests.programs.wide.program import judge_wide

from ..report import Table
from .benchmark import judge_on_all_cores, refuse_failures, verdicts_file
from .launches import FAILURES

ROUNDS = PROGRAM_COUNT
_KINDS = ("right", "refused", *FAILURES)


def measure(data: Path, rounds: int) -> list[Table]:
    """Each program runs in one process, and on two ranks under each backend in turn."""
    on_ranks = [backend for backend in BACKENDS if backend != "cpu"]
    groups = [
        [(backend, words(draw(seed))) for backend in ("cpu", on_ranks[seed % len(on_ranks)])]
        for seed in range(rounds)
    ]
    verdicts = judge_on_all_cores(groups, verdicts_file("wide"), judge_wide)
    refuse_failures(verdicts, lambda backend, program: command(parse(program), backend))
    counts = Counter((case[0], verdicts[case].kind) for group in groups for case in group)
    rows = [[backend, *(counts[backend, kind] for kind in _KINDS)] for backend in BACKENDS]
    return [{"title": "Wide generated programs", "rows": [["Backend", *_KINDS], *rows]}]
