"""`--mode check`: compare the user's own trainer with a plain loop, and across the backends.

This file starts the runs and prints the table. check_runs.py is what each of them does.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from ..config import TrainConfig
from ..errors import TrainerError
from ..messages import notify
from ..task import Task
from .check_compare import KNOWN_LIMIT, SAME, Comparison, Row, compare
from .check_record import Record
from .check_runs import BITS, LEFT_OUT, STEPS, run_cases

REQUEST = "SAMESTEP_CHECK"
"""Set in the runs' environment, to the folder for their records."""
_COLUMNS = {"gradients": ("gradient",), "weights": ("weight", "buffer"), "metrics": ("metric",)}


def check(trainer: Task) -> None:
    if folder := os.environ.get(REQUEST):
        run_cases(trainer, Path(folder))
        return
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise TrainerError("--mode check starts its own ranks. Run it with plain python.")

    engines = {"ddp": "DDP", "fsdp": "FSDP"}
    if importlib.util.find_spec("deepspeed"):
        engines |= {f"zero{stage}": f"DeepSpeed ZeRO-{stage}" for stage in range(4)}
    with tempfile.TemporaryDirectory(prefix="samestep-check-") as folder:
        scratch = Path(folder)
        notify("Taking a few steps in one process and in a plain loop, on the CPU ...")
        if error := _launch(scratch, []):
            raise TrainerError(f'The run "{_last_started(scratch)}" failed:\n{error}')
        notify(f"Taking them on 2 ranks under {', '.join(engines.values())} ...")
        _launch_engines(scratch, [*engines, *BITS])
        load = partial(Record.load, scratch)
        plain = load("plain")
        rows = {each.title: compare(each, load) for each in _comparisons(plain, engines)}

    notify(f"\n{'run':32}{''.join(f'{name:>10}' for name in _COLUMNS)}  (largest differences)")
    notify("\n".join(_line(title, row) for title, row in rows.items()))
    notify("\nNot checked:")
    notify("\n".join(f"  {each}" for each in _not_checked(trainer.config, plain, engines)))
    _conclude(rows, is_as_written=not (plain.draws or plain.batch_norms))


def _comparisons(plain: Record, engines: dict[str, str]) -> list[Comparison]:
    split = ("quiet", "plain-quiet") if plain.draws or plain.batch_norms else ("one", "plain")
    batch_norm = Comparison("BatchNorm in micro-batches", "batch-norm", "plain-batch-norm")
    return [
        Comparison("one process, run twice", "again", "one"),
        Comparison("whole batches, and a plain loop", "whole", "plain"),
        Comparison("micro-batches, and a plain loop", *split),
        *([batch_norm] if plain.batch_norms else []),
        Comparison("stop and resume", "resumed", "one"),
        *(Comparison(f"{title}, 2 ranks", name, "one") for name, title in engines.items()),
        *(Comparison(title, name, "bits") for name, title in BITS.items() if engines),
    ]


def _launch_engines(scratch: Path, engines: list[str]) -> None:
    """One launch runs them all. After a crash, another takes up those that are left."""
    launcher = str(Path(__file__).parent.with_name("launch.py"))
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    while engines:
        (scratch / "engines.json").write_text(json.dumps(engines))
        (scratch / "running").write_text(engines[0])
        if not (error := _launch(scratch, [launcher, *options])):
            return
        crashed = _last_started(scratch)
        Record(crash=error).save(scratch, crashed)
        engines = engines[engines.index(crashed) + 1 :]


def _launch(scratch: Path, launcher: list[str]) -> str | None:
    """Run the user's command again. Returns the end of its errors, if it fails."""
    environment = {
        **os.environ,
        REQUEST: str(scratch),
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
    }
    environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    # In every run, as the bits depend on it.
    environment.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 2) // 2)))
    command = [sys.executable, *launcher, *sys.argv]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if not done.returncode:
        return None
    return done.stderr.strip()[-6000:] or f"exit code {done.returncode}"


def _last_started(scratch: Path) -> str:
    return (scratch / "running").read_text() if (scratch / "running").exists() else "start"


def _line(title: str, row: Row) -> str:
    sizes = [[gap.size for gap in row.gaps if gap.kind in kinds] for kinds in _COLUMNS.values()]
    cells = "".join(f"{max(each):10.1e}" if each else " " * 10 for each in sizes)
    return f"{title:32}{cells}  {row.verdict}{': ' if row.detail else ''}{row.detail}"


def _not_checked(config: TrainConfig, plain: Record, engines: dict[str, str]) -> list[str]:
    items = [f"GPUs, more than 2 ranks, and whatever happens after step {STEPS}"]
    if changed := [n for n in LEFT_OUT if getattr(config, n) != getattr(TrainConfig, n)]:
        items.append(f"{', '.join(f'--{name}' for name in changed)}: the runs use the defaults")
    if "zero0" not in engines:
        items.append("DeepSpeed, which is not installed")
    if plain.draws:
        items.append(
            f"the random numbers of {' and '.join(sorted(plain.draws))} across micro-batch sizes: "
            "that row turns dropout off, and seeds each sample by its index"
        )
    return items


def _conclude(rows: dict[str, Row], is_as_written: bool) -> None:
    faults = [(title, row) for title, row in rows.items() if row.cause]
    if faults:
        title, row = min(faults, key=lambda fault: fault[1].verdict == KNOWN_LIMIT)
        label = "Known limit" if row.verdict == KNOWN_LIMIT else "Likely cause"
        raise TrainerError(
            f"{len(faults)} of {len(rows)} runs differ. The first: {title}, {row.detail}.\n"
            f"{label}: {row.cause}"
        )
    matching = sum(row.verdict == SAME for row in rows.values())
    if matching == len(rows) and is_as_written:
        notify("\nEvery run took the same steps.")
    else:
        notify(f"\n{matching} of {len(rows)} rows match. See above for what was not checked.")
