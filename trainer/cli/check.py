"""`--mode check`: run the user's own trainer in several ways, and compare the steps that it takes.

This file starts the runs and judges them. check_runs.py is what each of them does.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file

from ..errors import TrainerError, notify
from .check_runs import run_cases

REQUEST = "SAMESTEP_CHECK"
"""Set in the runs' environment, to the folder for their records."""

# Rounding is about 1e-7 of a weight and 1e-5 of an update. A real fault is far above both.
_OF_WEIGHT, _OF_UPDATE, _OF_METRIC = 2e-6, 1e-3, 1e-3


@dataclass
class Comparison:
    title: str
    run: str
    reference: str


def check(trainer: Any) -> None:
    if folder := os.environ.get(REQUEST):
        run_cases(trainer, Path(folder))
        return
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise TrainerError("--mode check starts its own ranks. Run it with plain python.")

    engines = {"ddp": "DDP", "fsdp": "FSDP"}
    if importlib.util.find_spec("deepspeed"):
        engines |= {f"zero{stage}": f"DeepSpeed ZeRO-{stage}" for stage in range(4)}
    else:
        notify("Notice: DeepSpeed is not installed, so it is not checked.")
    comparisons = [
        Comparison("one process, run twice", "again", "one"),
        Comparison("another micro-batch size", "other-size", "no-dropout"),
        Comparison("stop and resume", "resumed", "unbroken"),
        *(Comparison(f"{title}, 2 ranks", name, "one") for name, title in engines.items()),
    ]
    with tempfile.TemporaryDirectory(prefix="samestep-check-") as scratch:
        notify("Taking a few steps in one process, on the CPU ...")
        _launch(Path(scratch), [])
        notify(f"Taking them on 2 ranks under {', '.join(engines.values())} ...")
        Path(scratch, "engines.json").write_text(json.dumps(list(engines)))
        launcher = str(Path(__file__).parent.with_name("launch.py"))
        _launch(
            Path(scratch),
            [launcher, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
        )
        verdicts = [_compare(Path(scratch), comparison) for comparison in comparisons]

    notify(f"\n{'run':28}{'weights':>9}{'metrics':>9}  (largest differences)")
    notify("\n".join(line for line, _ in verdicts))
    if failures := [failure for _, failure in verdicts if failure]:
        raise TrainerError(
            f"{len(failures)} of {len(verdicts)} runs differ. The first: {failures[0]}"
        )
    notify("\nEvery run took the same steps.")


def _launch(scratch: Path, launcher: list[str]) -> None:
    environment = {
        **os.environ,
        REQUEST: str(scratch),
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
    }
    environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    if launcher:
        environment.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 2) // 2)))
    command = [sys.executable, *launcher, *sys.argv]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        case = (
            Path(scratch, "running").read_text() if Path(scratch, "running").exists() else "start"
        )
        raise TrainerError(f'The run "{case}" failed:\n{done.stderr.strip()[-6000:]}')


def _compare(scratch: Path, comparison: Comparison) -> tuple[str, str | None]:
    """A line for the table, and the diagnosis if the two runs differ."""
    names = (comparison.run, comparison.reference)
    facts, expected = (json.loads((scratch / f"{name}.json").read_bytes()) for name in names)
    if comparison.run == "other-size" and expected["draws_in_step"]:
        return f"{comparison.title:46}  skipped: training_step draws random numbers", None
    weights, reference = (load_file(scratch / f"{name}.safetensors") for name in names)

    largest, first = 0.0, None
    for step in range(expected["steps"] + 1):
        keys = [f"{step}/{name}" for name in expected["names"]]
        update = max(_gap(reference[key], reference["0/" + key.partition("/")[2]]) for key in keys)
        for key in keys:
            gap = _gap(weights[key], reference[key]) if key in weights else np.inf
            allowed = _OF_UPDATE * update + _OF_WEIGHT * _gap(reference[key], 0)
            largest = max(largest, gap)
            if not gap <= (0 if comparison.run in ("again", "resumed") else allowed):
                first = first or f"step {step}, parameter {key.partition('/')[2]}, by {gap:.1e}"
    gaps = {
        name: abs(facts["metrics"].get(name, np.inf) - value) / max(1.0, abs(value))
        for name, value in expected["metrics"].items()
        if np.isfinite(value)
    }
    metric = next((name for name, gap in gaps.items() if not gap <= _OF_METRIC), None)
    line = f"{comparison.title:28}{largest:9.1e}{max(gaps.values(), default=0):9.1e}  "
    if not (first or metric):
        return line + "same", None
    cause = _likely_cause(
        comparison.run, facts, expected, bool(first) or "eval/" not in (metric or "")
    )
    return (
        line + f"DIFFERS at {first or metric}",
        f"{comparison.title}, at {first or metric}.\nLikely cause: {cause}",
    )


def _gap(first: Any, second: Any) -> float:
    return (first.double() - second).abs().max().item() if first.numel() else 0.0


def _likely_cause(
    run: str, facts: dict[str, Any], expected: dict[str, Any], in_training: bool
) -> str:
    if not in_training:
        if run == "other-size":
            return "eval_loop averages over batches. Pass per-sample values through self.gather."
        return "eval_loop sees only its own rank's batches. Pass its outputs through self.gather."
    if run != "other-size" and facts["batches"] != expected["batches"]:
        return (
            "the batches differ, so the dataset or collator has an unseeded generator, or one of "
            "its own. Draw from the global ones (random, np.random, torch), which are seeded."
        )
    if run == "again":
        return "the model or training_step has an unseeded generator, or state that outlives a run."
    if run == "resumed":
        return "the task keeps state from step to step. Return it from task_state or a callback."
    if expected["has_batch_norm"]:
        return "BatchNorm, whose statistics depend on the micro-batch. Use GroupNorm or LayerNorm."
    if run == "other-size":
        return (
            "the loss is not a mean over what loss_weight counts. For a mean over tokens, return "
            "their number from loss_weight. Or the loss couples samples, or padding is not masked."
        )
    return "training_step depends on the rank, or keeps state from one micro-batch to the next."
