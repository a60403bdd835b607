"""Run the contenders in waves that fit into 80 GB together, and set each beside its mark."""

import json
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..processes import cores_for, on_ranks, start_ranks
from ..report import Table
from . import by_hand, ours
from .work import SMALL, lora_examples, sizes, write_inputs

TRAINER = "Hugging Face's Trainer"
WAVES: list[dict[tuple[str, str], Any]] = [
    {
        ("pretrain", "by hand, compiled"): by_hand.pretrain,
        ("pretrain", "samestep, compiled"): ours.pretrain,
        ("lora", "by hand, compiled"): partial(by_hand.lora, is_compiled=True),
        ("lora", "samestep, compiled"): partial(ours.lora, is_compiled=True),
    },
    {
        ("lora", "by hand"): partial(by_hand.lora, is_compiled=False),
        ("lora", "samestep"): partial(ours.lora, is_compiled=False),
        ("small", "by hand"): by_hand.small,
        ("small", "samestep"): ours.small,
    },
    {("lora", TRAINER): by_hand.hugging_face},
]
JOBS = {  # each with its title, and the contender that the others are compared with
    "pretrain": ("Pre-training a decoder, bf16", "by hand, compiled"),
    "lora": ("LoRA on a Llama, bf16", TRAINER),
    "small": ("The default small decoder", "by hand"),
}
TARGETS = {
    ("pretrain", "samestep, compiled"): "speed 0.97, memory 1.1",
    ("lora", "samestep"): "speed 2.3, memory 0.33",
    ("lora", "samestep, compiled"): "speed 3.5, memory 0.33",
    ("small", "samestep"): "speed 0.95",
}


def measure(data: Path, rounds: int) -> list[Table]:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    if torch.cuda.device_count() > 1:  # or the Trainer would use them all
        os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with tempfile.TemporaryDirectory() as scratch:
        on_ranks(1, cores_for(1), write_inputs, Path(scratch))
        results = {key: value for wave in WAVES for key, value in _run(wave, Path(scratch)).items()}
    size, has_gpu = sizes(), torch.cuda.is_available()
    tokens = {
        "pretrain": size.micro_batches * size.micro_batch * size.context,
        "lora": sum(len(a) + len(b) + 1 for a, b in lora_examples()) / size.steps,
        "small": SMALL["windows"] * SMALL["context"],
    }
    rows = [["", "", "tokens/s", "ms a step", "peak GB", "speed", "memory", "target on an H100"]]
    for job, (title, mark) in JOBS.items():
        for name in sorted((n for j, n in results if j == job), key=lambda n: (n != mark, n)):
            cells = _cells(results[job, name], results[job, mark], tokens[job])
            rows.append([title, name, *cells, TARGETS.get((job, name), "")])
    place = torch.cuda.get_device_name() if has_gpu else "a CPU, at a size that says nothing"
    return [
        {
            "title": f"On {place}, with torch {torch.__version__}",
            "rows": rows,
            "failed": not all(results.values()),
        }
    ]


def _run(wave: dict[tuple[str, str], Any], folder: Path) -> dict[tuple[str, str], Any]:
    """Each one's seconds a step in each round and its peak, or None if it failed."""
    places = {key: Path(tempfile.mkdtemp(dir=folder)) for key in wave}
    threads = cores_for(len(wave))
    for (process,) in [start_ranks(1, threads, places[key], wave[key], folder) for key in wave]:
        process.join()
    results: dict[tuple[str, str], Any] = dict.fromkeys(wave)
    for key, place in places.items():
        if (place / "result.json").exists():
            results[key] = json.loads((place / "result.json").read_text())
        else:  # as on a GPU that is too small for it. The others' figures still hold.
            print(f"{', '.join(key)} failed:\n{(place / 'output.log').read_text()[-3000:]}")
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
