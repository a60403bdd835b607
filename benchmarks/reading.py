"""How preparing data grows with its size: linearly for a table, and flat in memory for a corpus."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from tasks import TASKS
from trainer import CPUTrainer
from utils.data.options import ReadOptions
from utils.data.series import assign_roles, tidy
from utils.data.tables import read_table

from .processes import cores_for, on_ranks, peak_memory_mb
from .report import Table, alternate

NEEDS = ["beijing_pm25.csv", "tiny_shakespeare.txt"]


def _prepare(task: str, settings: dict[str, Any]) -> tuple[float, float]:
    """Read, cache, build the dataset, and fetch 200 batches."""
    job = type("Job", (TASKS[task], CPUTrainer), {})(TASKS[task].config_class(**settings))
    peak_memory_mb()
    before, start = peak_memory_mb(), time.perf_counter()
    job.prepare_data()
    dataset = job.build_dataset("train")
    for _, batch in zip(range(200), job.build_sampler(dataset), strict=False):
        dataset.__getitems__(batch)
    return time.perf_counter() - start, peak_memory_mb() - before


def _with_pandas(path: Path) -> float:
    start = time.perf_counter()
    pd.read_csv(path)
    return time.perf_counter() - start


def _with_samestep(path: Path) -> float:
    """From the file to typed rows in the order of their times."""
    start = time.perf_counter()
    table = read_table(str(path), ReadOptions(), ["pm2.5"])
    tidy(table, assign_roles(table, "pm2.5", [], [], None))
    return time.perf_counter() - start


def measure(data: Path, rounds: int) -> list[Table]:
    table = pd.read_csv(data / NEEDS[0], dtype=str, keep_default_na=False)
    rows = [["", "file, MB", "s", "peak MB"]]
    with tempfile.TemporaryDirectory() as scratch:
        for task, copies in (
            ("forecast", 1),
            ("forecast", 10),
            ("pretrain", 10),
            ("pretrain", 100),
        ):
            path = Path(scratch, f"{copies}.{'csv' if task == 'forecast' else 'txt'}")
            settings = {"train_data": str(path)}
            if task == "forecast":  # each copy is 8 years earlier, which keeps the leap days
                years = table["year"].astype(int)
                pd.concat(table.assign(year=years - 8 * n) for n in reversed(range(copies))).to_csv(
                    path, index=False
                )
                settings["target_column"] = "pm2.5"
            else:
                path.write_bytes((data / NEEDS[1]).read_bytes() * copies)
            seconds, megabytes = on_ranks(1, cores_for(1), _prepare, task, settings)[0]
            size = path.stat().st_size / 2**20
            rows.append(
                [f"{task}, {copies} copies", f"{size:.0f}", f"{seconds:.1f}", f"{megabytes:.0f}"]
            )
        path = Path(scratch, "10.csv")
        readers = {"pandas.read_csv": _with_pandas, "samestep": _with_samestep}
        runs = {name: partial(on_ranks, 1, cores_for(1), f, path) for name, f in readers.items()}
        times = {name: [each[0] for each in found] for name, found in alternate(runs, 5).items()}
    return [
        {"title": "Preparing data", "rows": rows},
        {"title": "Reading the larger table", "unit": "s", "rounds": times},
    ]
