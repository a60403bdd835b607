"""Run generated programs on every backend, and write docs/supported.md from the verdicts.

Verdicts are kept as they come. A second run repeats only what is missing or has failed, so delete
benchmarks/results/programs.jsonl to start afresh.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..report import Table
from .choices import OPTIONS, command, draw, parse, words
from .compare import BACKENDS, Verdict
from .launches import FAILURES, Case, judge_in_launches
from .page import count_verdicts, render_page

ROUNDS = 1000
ROOT = Path(__file__).parents[2]
VERDICTS = ROOT / "benchmarks/results/programs.jsonl"
PROGRAMS_PER_LAUNCH = 50  # engines leave process groups behind, each with threads and sockets


def measure(data: Path, rounds: int) -> list[Table]:
    drawn = [words(draw(seed)) for seed in range(rounds)]
    alone = [f"{name}={option}" for name, options in OPTIONS.items() for option in options]
    programs, kept = list(dict.fromkeys(alone + drawn)), _read_verdicts()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

    def work(core: int) -> None:
        own = programs[core::cores]
        for start in range(0, len(own), PROGRAMS_PER_LAUNCH):
            cases = [(b, p) for p in own[start : start + PROGRAMS_PER_LAUNCH] for b in BACKENDS]
            due = [case for case in cases if case not in kept or kept[case].kind in FAILURES]
            for case, verdict in judge_in_launches(due, core):
                with VERDICTS.open("a") as file:
                    file.write(json.dumps([*case, *verdict]) + "\n")

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(work, range(cores)))
    verdicts = _read_verdicts()
    if rounds >= ROUNDS:
        (ROOT / "docs/supported.md").write_text(render_page(drawn, verdicts))
    failed = [(b, p) for p in programs for b in BACKENDS if verdicts[b, p].kind in FAILURES]
    if failed:
        commands = "\n".join(command(parse(program), backend) for backend, program in failed)
        raise RuntimeError(f"These failed. Each command repeats one, and shrinks it:\n{commands}")
    return [count_verdicts(drawn, verdicts)]


def _read_verdicts() -> dict[Case, Verdict]:
    rows = map(json.loads, VERDICTS.read_text().splitlines() if VERDICTS.exists() else ())
    return {(backend, program): Verdict(*verdict) for backend, program, *verdict in rows}
