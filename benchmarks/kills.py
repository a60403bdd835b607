"""Kill runs with SIGKILL at seeded random moments. Each must end on an unbroken run's weights."""

import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from trainer import Callback

from .decoder_job import BACKENDS, decoder_job
from .processes import can_run, on_ranks, start_ranks
from .report import Table

KILLS, STEPS = 100, 160
SHAPE: dict[str, Any] = {
    "vocabulary": 32,
    "context": 8,
    "width": 16,
    "layers": 2,
    "heads": 2,
    "dropout": 0.1,
}


class _SaysWhen(Callback):
    def on_start(self, trainer: Any) -> None:
        Path("started").touch()


def _train(backend: str, save_every: int) -> None:
    settings: dict[str, Any] = {
        "max_steps": STEPS,
        "log_every": 1,
        "scheduler": "cosine",
        "weight_decay": 0.1,
    }
    decoder_job(
        backend,
        SHAPE,
        103,
        [_SaysWhen()],
        output_dir="run",
        global_batch_size=8,
        save_every=save_every,
        **settings,
    ).fit()


def _kill_once(backend: str, ranks: int, folder: Path, chance: random.Random) -> tuple[bool, bool]:
    """Whether the run was still going, and whether the kill left a save unfinished."""
    (folder / "started").unlink(missing_ok=True)
    processes = start_ranks(ranks, 1, folder, _train, backend, 1)

    def is_saving() -> bool:
        return any(folder.glob("run/checkpoints/.*"))

    def wait_for(condition: Any) -> None:
        while not condition() and all(process.is_alive() for process in processes):
            time.sleep(0.0005)

    wait_for((folder / "started").exists)
    time.sleep(chance.uniform(0, 0.03 if ranks == 1 else 0.25))
    if chance.random() < 0.5:
        wait_for(is_saving)
        time.sleep(chance.uniform(0, 0.003))
    was_alive = all(process.is_alive() for process in processes)
    for process in chance.sample(processes, ranks):
        process.kill()
    for process in processes:
        process.join()
    return was_alive, is_saving()


def measure(data: Path, rounds: int) -> list[Table]:
    chance = random.Random(0)
    rows: list[list[Any]] = [
        ["", "kills", "inside a save", "same weights", "each step logged once"]
    ]
    for number, backend in enumerate(BACKENDS):
        ranks = 2 if backend != "one process" and can_run(2) else 1
        with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:
            on_ranks(ranks, 1, _train, backend, 0, folder=Path(whole))
            share = range(number, KILLS, len(BACKENDS))
            kills = [_kill_once(backend, ranks, Path(broken), chance) for _ in share]
            on_ranks(ranks, 1, _train, backend, 0, folder=Path(broken))
            expected, found = (
                load_file(Path(each, "run/model.safetensors")) for each in (whole, broken)
            )
            same = all(torch.equal(expected[name], found[name]) for name in expected)
            lines = Path(broken, "run/metrics.jsonl").read_text().splitlines()
            once = [json.loads(line)["step"] for line in lines] == list(range(1, STEPS + 1))
        rows.append([backend, *map(sum, zip(*kills, strict=True)), same, once])
        if not (same and once and all(alive for alive, _ in kills)):
            raise RuntimeError(f"The check failed: {dict(zip(rows[0], rows[-1], strict=True))}")
    return [{"title": "kill -9", "rows": rows}]
