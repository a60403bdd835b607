"""What the audits cost over 1,000 steps, beside the same run without any.

Whole runs differ by more than that from one to the next. So only the audited steps are compared,
and their extra time is given as a share of the whole run's.
"""

import gc
import statistics
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from safetensors.torch import load_file

from trainer import Callback
from trainer.loop import AUDIT_EVERY, AUDIT_FIRST, Loop

from .decoder_job import decoder_job
from .processes import can_run, on_ranks
from .report import Table, alternate

ROUNDS, STEPS, BATCH = 3, 1000, 16
SHAPE = {"vocabulary": 65, "context": 32, "width": 64, "layers": 2, "heads": 4}
AUDITED = [step for step in range(1, STEPS + 1) if step <= AUDIT_FIRST or step % AUDIT_EVERY == 0]
JOBS = {
    "One process, whole batches": ("one process", 1, None),
    "One process, 4 micro-batches": ("one process", 1, BATCH // 4),
    "DDP, 2 ranks": ("DDP", 2, None),
    "FSDP, 2 ranks": ("FSDP", 2, None),
}


class _TimesSteps(Callback):
    def on_start(self, trainer: Any) -> None:
        self.times = [time.perf_counter()]

    def on_step_end(self, trainer: Any, updated: bool) -> None:
        self.times.append(time.perf_counter())


def _run(backend: str, micro_batch_size: int | None, is_audited: bool) -> dict[str, float]:
    timer, folder = _TimesSteps(), "audited" if is_audited else "unaudited"
    settings: dict[str, Any] = {"global_batch_size": BATCH, "micro_batch_size": micro_batch_size}
    settings |= {"output_dir": folder, "overwrite": True}
    with ExitStack() as patches:
        if not is_audited:
            for name in ("_split_audit_is_due", "_model_audit_is_due"):
                patches.enter_context(patch.object(Loop, name, return_value=False))
        decoder_job(backend, SHAPE, STEPS * BATCH, [timer], **settings).fit()
    times = timer.times
    in_audited_steps = sum(times[step] - times[step - 1] for step in AUDITED)
    return {"audited steps": in_audited_steps, "all": times[-1] - times[0]}


def _rounds(backend: str, micro_batch_size: int | None, rounds: int) -> list[str]:
    gc.freeze()  # In a forked process, the first full collection copies every page that it visits.
    run = partial(_run, backend, micro_batch_size)
    times = alternate({"with": partial(run, True), "without": partial(run, False)}, rounds)
    shares = [
        (audited["audited steps"] - unaudited["audited steps"]) / unaudited["all"]
        for audited, unaudited in zip(times["with"], times["without"], strict=True)
    ]
    first, second = (load_file(f"{name}/model.safetensors") for name in ("audited", "unaudited"))
    return [
        f"{statistics.median(each['all'] for each in times['without']):.1f} s",
        f"{statistics.median(shares):.2%} ({min(shares):.2%} to {max(shares):.2%})",
        "yes" if all(first[name].equal(second[name]) for name in first) else "NO",
    ]


def measure(data: Path, rounds: int) -> list[Table]:
    rows = [["", "Without audits", "The audits add", "Same bits"]]
    for title, (backend, ranks, size) in JOBS.items():
        if can_run(ranks):
            rows.append([title, *on_ranks(ranks, 1, _rounds, backend, size, rounds)[0]])
    return [{"title": "Audits over 1,000 steps", "rows": rows}]
