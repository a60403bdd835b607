"""Run generated programs on every backend, and write benchmarks/supported.md from the verdicts.

Verdicts are kept as they come, in a file that is named after the commit. A second run of the same
code repeats only what is missing or has failed, and one of other code starts afresh.
"""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from tests.programs.choices import OPTIONS, PROGRAM_COUNT, command, draw, parse, words
from tests.programs.compare import BACKENDS, Verdict
from tests.programs.generated import judge_generated

from ..report import Table
from .launches import FAILURES, Case, Judge, judge_in_launches
from .page import count_verdicts, render_page

ROUNDS = PROGRAM_COUNT
ROOT = Path(__file__).parents[2]
PROGRAMS_PER_LAUNCH = 50  # engines leave process groups behind, each with threads and sockets


def measure(data: Path, rounds: int) -> list[Table]:
    drawn = [words(draw(seed)) for seed in range(rounds)]
    alone = [f"{name}={option}" for name, options in OPTIONS.items() for option in options]
    programs = list(dict.fromkeys(alone + drawn))
    groups = [[(backend, program) for backend in BACKENDS] for program in programs]
    version = _code_version()
    verdicts = judge_on_all_cores(groups, verdicts_file("programs"), judge_generated)
    if rounds >= ROUNDS:
        (ROOT / "benchmarks/supported.md").write_text(render_page(drawn, verdicts, version))
    refuse_failures(verdicts, lambda backend, program: command(parse(program), backend))
    return [count_verdicts(drawn, verdicts)]


def verdicts_file(name: str) -> Path:
    version = _code_version()
    path = ROOT / f"benchmarks/results/{name}-{version or 'unversioned'}.jsonl"
    path.parent.mkdir(exist_ok=True)
    if version is None:  # Nothing tells whether the code has changed.
        path.unlink(missing_ok=True)
    return path


def judge_on_all_cores(groups: list[list[Case]], path: Path, judge: Judge) -> dict[Case, Verdict]:
    """Each group has the cases of one program, which share its plain loop."""
    kept = _read_verdicts(path)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

    def work(first: int) -> None:
        cases = [case for group in groups[first : first + PROGRAMS_PER_LAUNCH] for case in group]
        due = [case for case in cases if case not in kept or kept[case].kind in FAILURES]
        core = free_cores.get()
        try:
            for case, verdict in judge_in_launches(due, judge, core):
                with path.open("a") as file:
                    file.write(json.dumps([*case, *verdict]) + "\n")
        finally:
            free_cores.put(core)

    free_cores: SimpleQueue[int] = SimpleQueue()
    for core in range(cores):
        free_cores.put(core)
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(work, range(0, len(groups), PROGRAMS_PER_LAUNCH)))
    verdicts = _read_verdicts(path)
    return {case: verdicts[case] for group in groups for case in group}


def refuse_failures(verdicts: dict[Case, Verdict], command_for: Callable[[str, str], str]) -> None:
    failed = [command_for(*case) for case, verdict in verdicts.items() if verdict.kind in FAILURES]
    if failed:
        commands = "\n".join(failed)
        raise RuntimeError(f"These failed. Each command repeats one, and shrinks it:\n{commands}")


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
