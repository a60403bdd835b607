"""A two-layer LSTM, whose steps are so small that the trainer's own work shows."""

from functools import partial
from pathlib import Path

import torch

from trainer.distributed.membership import join

from .processes import Clock, can_run, on_ranks
from .report import Table, alternate

ROUNDS, WARM_UP, STEPS = 11, 30, 180


def _rounds(ranks: int, rounds: int) -> dict[str, list[float]]:
    from .contenders import CONTENDERS  # which reads the world's size as it is imported

    if ranks > 1:
        join(600)

    def time_one(name: str, best: bool) -> float:
        torch.manual_seed(0)
        torch.set_num_threads(1)
        clock = Clock(WARM_UP, STEPS)
        CONTENDERS[name](STEPS, clock.tick, best)
        return clock.milliseconds_per_step

    label = {False: "defaults", True: "best"}
    runs = {f"{n}, {label[best]}": partial(time_one, n, best) for n in CONTENDERS for best in label}
    return alternate(runs, rounds)


def measure(data: Path, rounds: int) -> list[Table]:
    titles = {1: "Small steps, one process", 2: "Small steps, 2 DDP ranks"}
    return [
        {
            "title": title,
            "unit": "ms a step",
            "rounds": on_ranks(ranks, 1, _rounds, ranks, rounds)[0],
        }
        for ranks, title in titles.items()
        if can_run(ranks)
    ]
