"""What saving 100M parameters and their AdamW state to an S3 server costs, beside a local disk."""

import os
import secrets
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from tests.s3_server import INSTALL, WEED, S3Server
from trainer import Callback, require_extra

from .decoder_job import LARGE, decoder_job
from .processes import cores_for, on_ranks, peak_memory_mb
from .report import Table, alternate

ROUNDS = 5
SAVES = 3


class _TimesSaves(Callback):
    def __init__(self) -> None:
        self.figures: list[tuple[float, float, float]] = []

    def on_step_end(self, trainer: Any, updated: bool) -> None:
        if trainer.step == trainer.config.max_steps:  # which the trainer saves by itself
            return
        peak_memory_mb()
        start = time.perf_counter()
        trainer.checkpoints.save(wait=False)
        stall = time.perf_counter() - start
        trainer.checkpoints.wait()
        self.figures.append((stall, time.perf_counter() - start, peak_memory_mb()))


def _launch(folder: str, environment: dict[str, str]) -> list[float]:
    os.environ.update(environment)
    timer, backend = _TimesSaves(), "DDP" if torch.cuda.is_available() else "one process"
    settings: dict[str, Any] = {"global_batch_size": 1, "max_steps": SAVES + 1, "keep_last": 1}
    output_dir = f"{folder}/{secrets.token_hex(4)}"
    decoder_job(backend, LARGE, 100, [timer], output_dir=output_dir, **settings).fit()
    return [statistics.median(values) for values in zip(*timer.figures, strict=True)]


def _on_a_disk() -> list[float]:
    return on_ranks(1, cores_for(1), _launch, "runs", {})[0]


def _in_a_store() -> list[float]:
    with tempfile.TemporaryDirectory() as folder, S3Server(Path(folder)) as server:
        return on_ranks(1, cores_for(1), _launch, "s3://bucket", server.environment)[0]


def measure(data: Path, rounds: int) -> list[Table]:
    if not WEED:
        print(f"Skipping store, which needs SeaweedFS: {INSTALL}\n")
        return []
    require_extra("s3", "s3fs")
    found = alternate({"A local disk": _on_a_disk, "samestep, to S3": _in_a_store}, rounds)
    figures = [("Stall for a checkpoint", "s"), ("Until it counts", "s"), ("Peak memory", "MB")]
    return [
        {
            "title": f"In a store: {title.lower()}",
            "unit": unit,
            "rounds": {name: [each[place] for each in values] for name, values in found.items()},
        }
        for place, (title, unit) in enumerate(figures)
    ]
