"""Judge many programs in one launch, and start another when one crashes or hangs."""

import gc
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch.distributed as dist

from tests.programs.compare import Verdict
from trainer.metrics.loggers import LOGGERS

Case = tuple[str, str]
"""A backend, and a program's choices in words."""
Judge = Callable[[str, str, Path], Verdict]
"""Of a case, in a folder."""

FAILURES = ("wrong", "wrongly refused", "crashed")
PATIENCE = 60  # seconds without a verdict


def judge_in_launches(
    cases: list[Case], judge: Judge, core: int | None = None
) -> Iterator[tuple[Case, Verdict]]:
    """Each verdict as it comes. The cpu backend is one process, and the others are two."""
    for ranks in (1, 2):
        waiting = [case for case in cases if (case[0] == "cpu") == (ranks == 1)]
        while waiting:
            for verdict in _launch(waiting, judge, ranks, core):
                yield waiting.pop(0), verdict


def _launch(cases: list[Case], judge: Judge, ranks: int, core: int | None) -> Iterator[Verdict]:
    """Ends after a failure, which may have left the ranks out of step."""
    from ..processes import start_ranks  # not above: the tests have their own fork server

    multiprocessing.set_forkserver_preload(
        [
            __name__,
            judge.__module__,
            "transformers.optimization",
            "torchao.optim",
            "trainer.engines.fsdp",
            "deepspeed.runtime.engine",
            "deepspeed.runtime.zero.muon.muon_optimizer",
        ]
    )
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", WANDB_MODE="offline")
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as name:
        folder = Path(name)
        processes = start_ranks(ranks, 1, folder, _rank_main, cases, judge, core)
        try:
            for number in range(len(cases)):
                paths = [folder / f"verdict-{number}-{rank}" for rank in range(ranks)]
                yield (verdict := _await_verdict(paths, processes))
                shutil.rmtree(folder / str(number), ignore_errors=True)
                if verdict.kind in FAILURES:
                    return
        finally:
            for process in processes:
                process.kill()
                process.join()


def _await_verdict(paths: list[Path], processes: list) -> Verdict:
    deadline = time.monotonic() + PATIENCE
    while True:
        is_over = time.monotonic() > deadline or any(process.exitcode for process in processes)
        verdicts = [Verdict(*json.loads(path.read_text())) for path in paths if path.exists()]
        if failures := [verdict for verdict in verdicts if verdict.kind in FAILURES]:
            return failures[0]
        if len(verdicts) == len(paths) and len({verdict.kind for verdict in verdicts}) == 1:
            return verdicts[0]
        if is_over or len(verdicts) == len(paths):
            output = paths[0].with_name("output.log").read_text()[-2000:]
            return Verdict("crashed", f"{output}\nA rank hung, died or disagreed: {verdicts}")
        time.sleep(0.05)


def _rank_main(cases: list[Case], judge: Judge, core: int | None) -> None:
    if core is not None and sys.platform == "linux":
        # Tiny ranks mostly wait for each other, and gloo spins while a woken thread has its lock.
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[core]})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    LOGGERS.pop("curves")  # drawing would take most of the time
    for number, case in enumerate(cases):
        if number % 10 == 0:
            gc.freeze()  # DeepSpeed collects garbage as it starts
        draft = Path(f"draft-{os.getpid()}")
        draft.write_text(json.dumps(judge(*case, Path(str(number)))))
        draft.rename(f"verdict-{number}-{dist.get_rank() if dist.is_initialized() else 0}")
