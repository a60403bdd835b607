"""Run each job's contenders, and set each beside its mark and its target."""

import json
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..processes import cores_for, on_ranks, start_ranks
from ..report import Table
from . import by_hand, ours
from .work import SMALL, lora_examples, sizes, write_inputs

Wave = dict[str, Callable[[Path], None]]
"""Contenders that fit into 80 GB together."""


@dataclass
class Job:
    title: str
    tokens: Callable[[], float]
    """In a step."""
    waves: list[Wave]
    """The first contender is the one that the others are compared with."""
    targets: dict[str, str]


def _pretraining_tokens(is_large: bool) -> float:
    size = sizes(is_large)
    return size.micro_batches * size.micro_batch * size.context


JOBS = {
    "pretrain": Job(
        "A 12 x 768 decoder, bf16",
        partial(_pretraining_tokens, False),
        [{"by hand, compiled": by_hand.pretrain, "samestep, compiled": ours.pretrain}],
        {"samestep, compiled": "speed 1.0, and then 468,000 tokens/s"},
    ),
    "large": Job(
        "A decoder of 1B, bf16",
        partial(_pretraining_tokens, True),
        [
            {"by hand, compiled": partial(by_hand.pretrain, is_large=True)},
            {"samestep, compiled": partial(ours.pretrain, is_large=True)},
            {"samestep, FP8": partial(ours.pretrain, is_large=True, fp8=True)},
        ],
        {"samestep, compiled": "speed 1.0", "samestep, FP8": "1.15 of the row above"},
    ),
    "lora": Job(
        "LoRA on a 1B Llama, bf16",
        lambda: sum(len(a) + len(b) + 1 for a, b in lora_examples()) / sizes().steps,
        [
            {"Hugging Face's Trainer": by_hand.hugging_face},
            {"TRL, with Liger on a GPU": partial(by_hand.hugging_face, with_trl=True)},
            {
                "by hand": partial(by_hand.lora, is_compiled=False),
                "samestep": partial(ours.lora, is_compiled=False),
            },
            {
                "by hand, compiled": partial(by_hand.lora, is_compiled=True),
                "samestep, compiled": partial(ours.lora, is_compiled=True),
            },
        ],
        {"samestep, compiled": "speed 3.5, and 1.5 of TRL's"},
    ),
    "small": Job(
        "The default small decoder",
        lambda: SMALL["windows"] * SMALL["context"],
        [{"by hand, eager": by_hand.small, "samestep": ours.small}],
        {"samestep": "speed 5"},
    ),
    "sampling": Job(
        "Sampling for GRPO, bf16",
        lambda: 64 * sizes().sampled_tokens,
        [{"transformers' generate": by_hand.generate, "samestep": ours.sampling}],
        {"samestep": "speed 4"},
    ),
}


def measure(data: Path, rounds: int, names: Iterable[str] = JOBS) -> list[Table]:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    if torch.cuda.device_count() > 1:  # or the Trainer would use them all
        os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    rows = [["", "", "tokens/s", "ms a step", "peak GB", "speed", "memory", "target on an H100"]]
    has_failed = False
    with tempfile.TemporaryDirectory() as scratch:
        on_ranks(1, cores_for(1), write_inputs, Path(scratch))
        for job in map(JOBS.__getitem__, names):
            results = {n: r for wave in job.waves for n, r in _run(wave, Path(scratch)).items()}
            has_failed |= not all(results.values())
            mark = next(iter(results.values()))
            for name, own in results.items():
                cells = _cells(own, mark, job.tokens())
                rows.append([job.title, name, *cells, job.targets.get(name, "")])
                print(*rows[-1], sep=" | ", flush=True)  # In case the machine goes before the end.
    place = (
        torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else "a CPU, at a size that says nothing"
    )
    title = f"On {place}, with torch {torch.__version__}"
    return [{"title": title, "rows": rows, "failed": has_failed}]


def _run(wave: Wave, folder: Path) -> dict[str, Any]:
    """Each one's seconds a step in each round and its peak, or None if it failed."""
    places = {key: Path(tempfile.mkdtemp(dir=folder)) for key in wave}
    threads = cores_for(len(wave))
    for (process,) in [start_ranks(1, threads, places[key], wave[key], folder) for key in wave]:
        process.join()
    results: dict[str, Any] = dict.fromkeys(wave)
    for key, place in places.items():
        if (place / "result.json").exists():
            results[key] = json.loads((place / "result.json").read_text())
        else:  # as on a GPU that is too small for it. The others' figures still hold.
            print(f"{key} failed:\n{(place / 'output.log').read_text()[-3000:]}")
    return results


def _cells(own: Any, mark: Any, tokens: float) -> list[str]:
    if own is None:
        return ["failed", *[""] * 4]
    rounds, peak = own
    seconds = statistics.median(rounds)
    spread = f"{1000 * seconds:.1f} ({1000 * min(rounds):.1f} to {1000 * max(rounds):.1f})"
    ratios = [statistics.median(mark[0]) / seconds, peak / mark[1]] if mark else []
    shown = [f"{ratio:.2f}" for ratio in ratios] or ["", ""]
    return [f"{tokens / seconds:,.0f}", spread, f"{peak * 2**20 / 1e9:.1f}", *shown]
