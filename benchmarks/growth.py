"""How a resume grows with the run: linearly in time, and flat in memory for its metrics."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer import CPUTrainer, TrainConfig

from .processes import cores_for, on_ranks, peak_memory_mb
from .report import Table

ROUNDS = 3
SIZES = {"tensors": (500, 5_000), "rows of metrics": (50_000, 500_000)}


class _Job(CPUTrainer):
    tensors = 1

    def build_dataset(self, split: str) -> Any:
        return [0.0] if split == "train" else None

    def build_model(self) -> nn.Module:
        return nn.ParameterList(torch.ones(16) for _ in range(self.tensors))

    def training_step(self, model: Any, batch: Any) -> torch.Tensor:
        return torch.cat(list(model)).square().mean()


def _fit(tensors: int, steps: int, output_dir: str = "run") -> None:
    job = _Job(TrainConfig(output_dir=output_dir, max_steps=steps))
    job.tensors = tensors
    job.fit()


def _resume(tensors: int, steps: int) -> tuple[float, float]:
    """A whole launch of one more step: load, train, save, and draw the curves."""
    _fit(1, 1, f"warm-up-{steps}")  # so that imports count in neither size
    peak_memory_mb()
    before, start = peak_memory_mb(), time.perf_counter()
    _fit(tensors, steps)
    return time.perf_counter() - start, peak_memory_mb() - before


def _measure_one(tensors: int, rows: int, rounds: int) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        on_ranks(1, cores_for(1), _fit, tensors, 1, folder=folder)
        metrics = folder / "run" / "metrics.jsonl"
        line = json.dumps(json.loads(metrics.read_text())) + "\n"
        with metrics.open("w") as file:
            file.writelines(line for _ in range(rows))
        results = [
            on_ranks(1, cores_for(1), _resume, tensors, steps, folder=folder)[0]
            for steps in range(2, 2 + rounds)
        ]
    return [statistics.median(values) for values in zip(*results, strict=True)]


def measure(data: Path, rounds: int) -> list[Table]:
    rows = [["", "s", "times the smaller", "peak MB"]]
    for name, sizes in SIZES.items():
        shapes = [(size, 1) if name == "tensors" else (1, size) for size in sizes]
        results = [_measure_one(*shape, rounds) for shape in shapes]
        for size, (seconds, megabytes) in zip(sizes, results, strict=True):
            ratio = seconds / results[0][0]
            rows.append([f"{size:,} {name}", f"{seconds:.2f}", f"{ratio:.1f}", f"{megabytes:.0f}"])
    return [{"title": "Resuming a run of ten times the size", "rows": rows}]
