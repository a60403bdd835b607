"""Run generated programs on every backend, and write docs/supported.md from the verdicts.

Verdicts are kept as they come, in a file that is named after the commit. A second run of the same
code repeats only what is missing or has failed, and one of other code starts afresh.
"""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.programs.choices import OPTIONS, PROGRAM_COUNT, command, draw, parse, words
from tests.programs.compare import BACKENDS, Verdict

from ..report import Table
from .launches import FAILURES, Case, judge_in_launches
from .page import count_verdicts, render_page

ROUNDS = PROGRAM_COUNT
ROOT = Path(__file__).parents[2]
PROGRAMS_PER_LAUNCH = 50  # engines leave process groups behind, each with threads and sockets


def measure(data: Path, rounds: int) -> list[Table]:
    drawn = [words(draw(seed)) for seed in range(rounds)]
    alone = [f"{name}={option}" for name, options in OPTIONS.items() for option in options]
    programs = list(dict.fromkeys(alone + drawn))
    version = _code_version()
    path = ROOT / f"benchmarks/results/programs-{version or 'unversioned'}.jsonl"
    path.parent.mkdir(exist_ok=True)
    if version is None:  # nothing tells whether the code has changed
        path.unlink(missing_ok=True)
    kept = _read_verdicts(path)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

    def work(core: int) -> None:
        own = programs[core::cores]
        for start in range(0, len(own), PROGRAMS_PER_LAUNCH):
            cases = [(b, p) for p in own[start : start + PROGRAMS_PER_LAUNCH] for b in BACKENDS]
            due = [case for case in cases if case not in kept or kept[case].kind in FAILURES]
            for case, verdict in judge_in_launches(due, core):
                with path.open("a") as file:
                    file.write(json.dumps([*case, *verdict]) + "\n")

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(work, range(cores)))
    verdicts = _read_verdicts(path)
    if rounds >= ROUNDS:
        (ROOT / "docs/supported.md").write_text(render_page(drawn, verdicts, version))
    failed = [(b, p) for p in programs for b in BACKENDS if verdicts[b, p].kind in FAILURES]
    if failed:
        commands = "\n".join(command(parse(program), backend) for backend, program in failed)
        raise RuntimeError(f"These failed. Each command repeats one, and shrinks it:\n{commands}")
    return [count_verdicts(drawn, verdicts)]


def _code_version() -> str | None:
    """The commit, with a hash of any uncommitted edits to the code. None without git."""

    def git(*arguments: str) -> bytes:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, stderr=subprocess.DEVNULL)

    try:
        commit = git("rev-parse", "--short", "HEAD").decode().strip()
        edits = git("diff", "HEAD", "--", "trainer", "tests/programs", "benchmarks/programs")
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{commit}+{hashlib.sha256(edits).hexdigest()[:7]}" if edits else commit


def _read_verdicts(path: Path) -> dict[Case, Verdict]:
    if not path.exists():
        return {}
    rows = map(json.loads, path.read_text().splitlines())
    return {(backend, program): Verdict(*verdict) for backend, program, *verdict in rows}
