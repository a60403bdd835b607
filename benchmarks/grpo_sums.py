"""GRPO teaches SmolLM2-135M-Instruct to answer a sum with the bare number, from rewards alone."""

import json
import random
import time
from pathlib import Path
from typing import Any

from tasks.grpo import GRPO, GRPOConfig
from trainer import CPUTrainer

from .processes import cores_for, on_ranks
from .report import Table

MODEL, STEPS, HELD_OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 100


def _train() -> list[list[str]]:
    # Only one order of each pair is used, so that no held-out sum is trained on in the other.
    pairs = [(first, second) for first in range(1, 31) for second in range(1, first + 1)]
    random.Random(0).shuffle(pairs)
    records = [
        {"system": "Answer with only the number.", "question": f"{a} + {b} =", "answer": str(a + b)}
        for a, b in pairs
    ]
    Path("eval.json").write_text(json.dumps(records[:HELD_OUT]))
    Path("train.json").write_text(json.dumps(records[HELD_OUT:]))
    config = GRPOConfig(
        pretrained_model=MODEL,
        train_data="train.json",
        eval_data="eval.json",
        output_dir="run",
        reward=["exact_match", "format"],
        reward_weights=[1, 0.2],
        response_format=r"\d+",
        lora_rank=16,
        learning_rate=3e-4,
        max_new_tokens=8,
        micro_batch_size=4,
        eval_batch_size=50,
        max_steps=STEPS,
        eval_every=10,
        eval_at_start=True,
    )
    job: Any = type("Job", (GRPO, CPUTrainer), {})
    start = time.perf_counter()
    job(config).fit()
    minutes = (time.perf_counter() - start) / 60
    rows = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    names = ("eval/reward/exact_match", "eval/reward/format")
    found = [[row["step"], *(f"{row[n]:.2f}" for n in names)] for row in rows if names[0] in row]
    return [*found, [f"{minutes:.1f} minutes in all", "", ""]]


def measure(data: Path, rounds: int) -> list[Table]:
    rows = [["Step", "Exact match", "A bare number"], *on_ranks(1, cores_for(1), _train)[0]]
    return [{"title": f"GRPO on {HELD_OUT} held-out sums", "rows": rows}]
