"""Run a function on fresh ranks, in a scratch folder, and time or weigh what it does."""

import json
import multiprocessing
import os
import re
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainer import Callback

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["torch._dynamo", "trainer.engines.fsdp", "matplotlib.figure"])


def start_ranks(
    ranks: int, threads: int, folder: Path, function: Callable[..., Any], *args: Any
) -> list[Any]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": probe.getsockname()[1],
            "WORLD_SIZE": ranks,
        }
    processes = []
    for rank in range(ranks):
        place = (
            {**shared, "RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}
            if ranks > 1
            else {}
        )
        processes.append(
            _forks.Process(target=_rank_main, args=(place, threads, folder, function, args))
        )
        processes[-1].start()
    return processes


def on_ranks(
    ranks: int, threads: int, function: Callable[..., Any], *args: Any, folder: Path | None = None
) -> list[Any]:
    """Each rank's result."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        processes = start_ranks(ranks, threads, folder, function, *args)
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            raise RuntimeError((folder / "output.log").read_text()[-5000:])
        return [json.loads((folder / f"result-{rank}.json").read_text()) for rank in range(ranks)]


def _rank_main(place: dict[str, Any], threads: int, folder: Path, function: Any, args: Any) -> None:
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(SAMESTEP_CACHE=str(folder / "cache"), OMP_NUM_THREADS=str(threads))
    os.chdir(folder)
    log = os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(threads)
    Path(f"result-{place.get('RANK', 0)}.json").write_text(json.dumps(function(*args)))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    os._exit(0)


def cores_for(ranks: int) -> int:
    return max(1, (os.cpu_count() or 1) // ranks)


def can_run(ranks: int) -> bool:
    """Where there are GPUs, each rank needs one."""
    return not 0 < torch.cuda.device_count() < ranks


def own_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cpu")


def peak_memory_mb() -> float:
    """The most that this process has held since the last call: on its GPU, or else resident."""
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak / 2**20
    kilobytes = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
    Path("/proc/self/clear_refs").write_text("5")
    return kilobytes / 2**10


class Clock(Callback):
    """Times the steps after `first`, up to `last`. Every loop calls `tick` after each step."""

    def __init__(self, first: int, last: int) -> None:
        self.first, self.last, self.steps = first, last, 0
        self.times: dict[int, float] = {}

    def tick(self) -> None:
        self.steps += 1
        self.note()

    def note(self) -> None:
        if self.steps in (self.first, self.last):
            torch.get_device_module(own_device()).synchronize()
            self.times[self.steps] = time.perf_counter()

    def on_start(self, trainer: Any) -> None:
        self.note()

    def on_step_end(self, trainer: Any, updated: bool) -> None:
        self.tick()

    @property
    def seconds(self) -> float:
        return self.times[self.last] - self.times[self.first]

    @property
    def milliseconds_per_step(self) -> float:
        return 1000 * self.seconds / (self.last - self.first)
