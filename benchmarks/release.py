"""Today's library beside release 1.0's, in the same run: the time of a step, and peak memory.

It takes that release from the git history, and imports it under another name.
"""

import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

import trainer

from . import sharded, small_steps
from .decoder_job import decoder_job
from .memory import peaks_of_step
from .processes import Clock, cores_for, on_ranks
from .report import Table, alternate

ROUNDS = 21
RELEASE, TODAY = "b4b5c64", "today"
MEMORY_BACKENDS = ("DDP", "ZeRO-0", "ZeRO-1", "ZeRO-2", "ZeRO-3")
Job = Callable[[ModuleType], float]


def measure(data: Path, rounds: int) -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["git", "archive", "--prefix=released/", f"{RELEASE}:trainer"]
        archive = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        return [
            _times("A small step in one process", 1, _small_step, folder, 2 * rounds),
            _times("A small step on 2 DDP ranks", 2, _small_step, folder, rounds // 3 + 1),
            _times("The decoder under FSDP, 2 ranks", 2, _fsdp_step, folder, rounds),
            _memory(folder),
        ]


def _library(name: str, folder: str) -> ModuleType:
    if name == TODAY:
        return trainer
    sys.path.append(folder)
    return importlib.import_module("released")


def _small_step(library: ModuleType) -> float:
    from .contenders import samestep  # It reads the world's size as it is imported.

    torch.set_num_threads(1)
    clock = Clock(small_steps.WARM_UP, small_steps.STEPS)
    # One more step follows the timed ones, since a run's last step is audited.
    samestep(small_steps.STEPS + 1, clock.tick, library=library)
    return clock.milliseconds_per_step


def _fsdp_step(library: ModuleType) -> float:
    clock, size = Clock(sharded.WARM_UP, sharded.STEPS), sharded.BATCH
    samples = (sharded.STEPS + 1) * size
    decoder_job(
        "FSDP", sharded.SHAPE, samples, [clock], library=library, global_batch_size=size
    ).fit()
    return clock.milliseconds_per_step


def _rounds(job: Job, folder: str, rounds: int) -> dict[str, list[float]]:
    return alternate({n: partial(job, _library(n, folder)) for n in (RELEASE, TODAY)}, rounds)


def _times(title: str, ranks: int, job: Job, folder: str, rounds: int) -> Table:
    times = on_ranks(ranks, 1, _rounds, job, folder, rounds)[0]
    return {"title": title, "unit": "ms a step", "rounds": times}


def _peaks(name: str, folder: str, backend: str, step: int) -> dict[str, float]:
    return peaks_of_step(backend, 2, step, {"library": _library(name, folder)})


def _memory(folder: str) -> Table:
    """A first launch takes three steps, and a second one resumes for three more."""
    rows = [["", "launch", RELEASE, TODAY, "ratio"]]
    for backend in MEMORY_BACKENDS:
        peaks = {}
        for name in (RELEASE, TODAY):
            with tempfile.TemporaryDirectory() as run:
                for launch, step in (("first", 3), ("resumed", 6)):
                    arguments = (name, folder, backend, step)
                    ranks = on_ranks(2, cores_for(2), _peaks, *arguments, folder=Path(run))
                    peaks[name, launch] = max(rank["step"] for rank in ranks)
        for launch in ("first", "resumed"):
            before, now = peaks[RELEASE, launch], peaks[TODAY, launch]
            rows.append([backend, launch, f"{before:.0f}", f"{now:.0f}", f"{now / before:.2f}"])
    return {"title": "Peak MB per rank in a launch's steps, on 2 ranks", "rows": rows}
