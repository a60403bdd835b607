"""What --deterministic costs: time and memory as measured, and traffic as calculated."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from trainer.distributed.membership import join

from .decoder_job import decoder_job
from .memory import peaks_of_step
from .processes import Clock, can_run, cores_for, on_ranks
from .report import Table, alternate
from .sharded import BATCH, SHAPE, STEPS, WARM_UP

ROUNDS, RANKS_PER_NODE = 11, 8


def _step_time(backend: str, deterministic: bool) -> float:
    clock = Clock(WARM_UP, STEPS)
    sizes: dict[str, Any] = {"global_batch_size": BATCH, "micro_batch_size": BATCH // 2}
    decoder_job(backend, SHAPE, STEPS * BATCH, [clock], deterministic=deterministic, **sizes).fit()
    return clock.milliseconds_per_step


def _rounds(backend: str, rounds: int) -> dict[str, list[float]]:
    join(600)
    names = {"usual": False, "samestep --deterministic": True}
    return alternate({k: partial(_step_time, backend, flag) for k, flag in names.items()}, rounds)


def _memory(ranks: int) -> float:
    settings = {"deterministic": True, "micro_batch_size": 2}
    with tempfile.TemporaryDirectory() as scratch:
        for step in (1, 2):  # the second has the optimizer's state to hold
            job = (peaks_of_step, "FSDP", ranks, step, settings)
            peaks = on_ranks(ranks, cores_for(ranks), *job, folder=Path(scratch))
    return max(rank["step"] for rank in peaks)


def _traffic(ranks: int) -> list[list[Any]]:
    """In gradients' worth of bytes, against ring collectives, with one micro-batch a rank."""
    ring = (ranks - 1) / ranks  # what a rank sends in one gather or reduction, and in an all-to-all
    ring_between = ring if ranks > RANKS_PER_NODE else 0
    all_to_all_between = RANKS_PER_NODE * (ranks - RANKS_PER_NODE) / ranks
    rows = []
    for backend, gathers in (("DDP", 1), ("FSDP", 2)):
        usual, ordered = (gathers + 1) * ring_between, gathers * ring_between + all_to_all_between
        rows.append([backend, ranks, *(f"{x:.2f}" for x in ((gathers + 1) * ring, usual, ordered))])
    return rows


def measure(data: Path, rounds: int) -> list[Table]:
    times = [
        {
            "title": f"--deterministic, {backend}, 2 ranks",
            "unit": "ms a step",
            "rounds": on_ranks(2, cores_for(2), _rounds, backend, rounds)[0],
        }
        for backend in ("DDP", "FSDP")
        if can_run(2)
    ]
    memory = [[ranks, f"{_memory(ranks):.0f}"] for ranks in filter(can_run, (1, 2, 4))]
    header = ["", "ranks", "sent by a rank, either way", "leaving a node", "with --deterministic"]
    return [
        *times,
        {"title": "FSDP with --deterministic", "rows": [["ranks", "peak MB a rank"], *memory]},
        {"title": "Traffic", "rows": [header, *(row for n in (8, 64, 512) for row in _traffic(n))]},
    ]
