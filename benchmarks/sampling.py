"""One epoch of batches of 32 from 10 million lengths."""

import time
from functools import partial
from pathlib import Path

import numpy as np

from trainer import DistributedBucketSampler, LengthGroupedSampler

from .processes import on_ranks, peak_memory_mb
from .report import Table, alternate

ROUNDS, COUNT = 3, 10_000_000


def _epoch(name: str, count: int) -> tuple[float, float]:
    lengths = np.random.RandomState(0).randint(1, 513, count)
    if name == "Hugging Face":
        from transformers.trainer_pt_utils import LengthGroupedSampler as Theirs

        make = partial(Theirs, 32, lengths=lengths.tolist())
    else:
        make = partial(
            DistributedBucketSampler if "bucket" in name else LengthGroupedSampler, lengths, 32
        )
    peak_memory_mb()
    before, start = peak_memory_mb(), time.perf_counter()
    for _ in make():
        pass
    return time.perf_counter() - start, peak_memory_mb() - before


def measure(data: Path, rounds: int) -> list[Table]:
    names = ("Hugging Face", "samestep, length-grouped", "samestep, bucket")
    values = alternate(
        {name: partial(on_ranks, 1, 1, _epoch, name, COUNT) for name in names}, rounds
    )
    seconds = {name: [ranks[0][0] for ranks in values[name]] for name in names}
    tenth = {name: on_ranks(1, 1, _epoch, name, COUNT // 10)[0][1] for name in names}
    memory = [[name, f"{tenth[name]:.0f}", f"{values[name][0][0][1]:.0f}"] for name in names]
    return [
        {"title": "Sampler, 10 million lengths", "unit": "s", "rounds": seconds},
        {"title": "Sampler's memory, MB", "rows": [["", "1 million", "10 million"], *memory]},
    ]
