"""How long training waits for a checkpoint of 100M parameters and their AdamW state."""

import time
from pathlib import Path
from typing import Any

import torch

from trainer import Callback

from .decoder_job import LARGE, decoder_job
from .processes import cores_for, on_ranks
from .report import Table

ROUNDS = 7


class _TimesBoth(Callback):
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = {"torch.save": [], "samestep": []}

    def on_step_end(self, trainer: Any, updated: bool) -> None:
        state = {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
        saves = {
            "torch.save": lambda: torch.save(state, "plain.pt"),
            "samestep": lambda: trainer.checkpoints.save(wait=False),
        }
        if trainer.step == trainer.config.max_steps:  # which the trainer saves by itself
            return
        for name in sorted(saves, reverse=trainer.step % 2 == 0):
            start = time.perf_counter()
            saves[name]()
            self.seconds[name].append(time.perf_counter() - start)
            trainer.checkpoints.wait()
            Path("plain.pt").unlink(missing_ok=True)


def _rounds(rounds: int) -> dict[str, list[float]]:
    timer = _TimesBoth()
    backend = "DDP" if torch.cuda.is_available() else "one process"
    decoder_job(
        backend, LARGE, 100, [timer], global_batch_size=1, max_steps=rounds + 1, keep_last=1
    ).fit()
    return timer.seconds


def measure(data: Path, rounds: int) -> list[Table]:
    values = on_ranks(1, cores_for(1), _rounds, rounds)[0]
    return [{"title": "Stall for a checkpoint", "unit": "s", "rounds": values}]
