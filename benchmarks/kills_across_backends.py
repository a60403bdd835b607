"""Kill --deterministic runs, and restart each on a backend and world size drawn at random."""

import json
import random
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from trainer import Callback

from .decoder_job import decoder_job
from .kills import SHAPE
from .processes import can_run, on_ranks, start_ranks
from .report import Table

ROUNDS, STEPS = 1000, 60
MOMENTS = ("start-up", "training", "evaluation", "saving")
SETTINGS = {
    **{"max_steps": STEPS, "global_batch_size": 8, "micro_batch_size": 2, "log_every": 1},
    **{"eval_every": 2, "eval_batch_size": 2, "scheduler": "cosine", "weight_decay": 0.1},
}


class _NotesPhase(Callback):
    """On rank 0, by a file that is there while the phase lasts."""

    def on_start(self, trainer: Any) -> None:
        self.is_main = trainer.world.is_main
        trainer.model.register_forward_pre_hook(self.before_forward)

    def before_forward(self, model: Any, _: Any) -> None:
        if self.is_main:
            Path("training").touch()
            if not model.training:
                Path("evaluation").touch()

    def on_log(self, trainer: Any, metrics: dict[str, float]) -> None:
        if self.is_main:
            Path("evaluation").unlink(missing_ok=True)


def _train(backend: str, save_every: int) -> None:
    settings: dict[str, Any] = {"output_dir": "run", "save_every": save_every, **SETTINGS}
    job = decoder_job(backend, SHAPE, 103, [_NotesPhase()], 13, deterministic=True, **settings)
    job.fit()


def _phase(folder: Path) -> str:
    if not (folder / "training").exists():
        return "start-up"
    if any(folder.glob("run/checkpoints/.*")):
        return "saving"
    return "evaluation" if (folder / "evaluation").exists() else "training"


def _kill_once(folder: Path, chance: random.Random, start_ups: dict[Any, float]) -> str | None:
    """The phase that the kill met, or None if the run had finished."""
    backend = chance.choice(["one process", "DDP", "FSDP"])
    ranks = 1 if backend == "one process" else chance.choice(list(filter(can_run, (1, 2, 3, 4))))
    moment, delay = chance.choice(MOMENTS), chance.random()
    order = chance.sample(range(ranks), ranks)
    for marker in ("training", "evaluation"):
        (folder / marker).unlink(missing_ok=True)
    processes, launched = start_ranks(ranks, 1, folder, _train, backend, 1), time.monotonic()

    def wait_for(condition: Callable[[], bool]) -> None:
        while not condition() and all(process.is_alive() for process in processes):
            time.sleep(0.001)

    if moment == "start-up":
        time.sleep(delay * start_ups.get((backend, ranks), 0.1))
    else:
        wait_for((folder / "training").exists)
        start_ups[backend, ranks] = time.monotonic() - launched
        time.sleep(delay * 0.03 * ranks)
        wait_for(lambda: _phase(folder) == moment)
    codes = [process.exitcode for process in processes]
    for rank in order:
        processes[rank].kill()
    for process in processes:
        process.join()
    if any(codes):
        raise RuntimeError((folder / "output.log").read_text()[-5000:])
    return None if 0 in codes else _phase(folder)


def _bits(folder: Path) -> tuple[dict[Any, bytes], list[dict[str, float]]]:
    """The final weights, the optimizer's state, and all that was logged but times and sizes."""
    last = max(folder.glob("run/checkpoints/step-*"))
    tensors = {
        (path.name.rpartition("-")[0], name): tensor.numpy().tobytes()
        for path in [folder / "run/model.safetensors", *last.glob("*.safetensors")]
        for name, tensor in load_file(path).items()
    }
    rows = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    varies = re.compile("second|wait|memory").search
    return tensors, [{k: value for k, value in row.items() if not varies(k)} for row in rows]


def measure(data: Path, rounds: int) -> list[Table]:
    with tempfile.TemporaryDirectory() as name:
        on_ranks(1, 1, _train, "one process", 0, folder=Path(name))
        expected = _bits(Path(name))
    if [row["step"] for row in expected[1] if "train/loss" in row] != list(range(1, STEPS + 1)):
        raise RuntimeError("The unbroken run did not log each step once.")
    chance, met, runs = random.Random(0), Counter[str](), 0
    start_ups: dict[Any, float] = {}
    while met.total() < rounds:
        folder = Path(tempfile.mkdtemp())
        while met.total() < rounds and (phase := _kill_once(folder, chance, start_ups)):
            met[phase] += 1
        on_ranks(1, 1, _train, "one process", 0, folder=folder)
        if _bits(folder) != expected:
            raise RuntimeError(f"The run in {folder} differs from an unbroken one.")
        shutil.rmtree(folder)
        runs += 1
        print(f"{met.total()} kills", flush=True)
    header = ["kills", *(f"in {moment}" for moment in MOMENTS), "runs, all with the same bits"]
    row = [met.total(), *(met[moment] for moment in MOMENTS), runs]
    return [{"title": "kill -9, across backends", "rows": [header, row]}]
