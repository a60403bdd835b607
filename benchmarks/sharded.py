"""A small decoder on 2 ranks: samestep beside the shortest correct loop on the same engine."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from networks.decoder import Decoder
from trainer.distributed.membership import join
from trainer.distributed.world import World
from trainer.engines.deepspeed.internals import import_deepspeed

from .decoder_job import decoder_job, next_token_loss, random_tokens
from .processes import Clock, can_run, cores_for, on_ranks
from .report import Table, alternate

ROUNDS, WARM_UP, STEPS, BATCH = 15, 10, 30, 16
SHAPE: dict[str, Any] = {"vocabulary": 256, "context": 64, "width": 128, "layers": 4, "heads": 4}


def _batches(world: World) -> Iterator[torch.Tensor]:
    rows: Any = random_tokens(STEPS * BATCH, SHAPE)
    for batch in DataLoader(rows, BATCH // world.size, sampler=DistributedSampler(rows)):
        yield batch.to(world.device)


def _by_hand(backend: str, world: World) -> float:
    model, clock = Decoder(**SHAPE).to(world.device), Clock(WARM_UP, STEPS)
    if backend == "FSDP":
        for unit in [*model.blocks, model]:
            fully_shard(unit)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for batch in _batches(world):
            next_token_loss(model, batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            clock.tick()
    else:
        settings = {"train_batch_size": BATCH, "zero_optimization": {"stage": int(backend[-1])}}
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        engine = import_deepspeed(world).initialize(
            model=model, optimizer=optimizer, config=settings
        )[0]
        for batch in _batches(world):
            engine.backward(next_token_loss(engine, batch))
            engine.step()
            clock.tick()
    return clock.milliseconds_per_step


def _with_samestep(backend: str) -> float:
    clock = Clock(WARM_UP, STEPS)
    # The timed steps lie between the audited ones: a launch's first ten, and its last.
    decoder_job(backend, SHAPE, (STEPS + 1) * BATCH, [clock], global_batch_size=BATCH).fit()
    return clock.milliseconds_per_step


def _rounds(backend: str, rounds: int) -> dict[str, list[float]]:
    by_hand = partial(_by_hand, backend, join(600))
    return alternate(
        {"hand-written": by_hand, "samestep": partial(_with_samestep, backend)}, rounds
    )


def measure(data: Path, rounds: int) -> list[Table]:
    return [
        {
            "title": f"{backend}, 2 ranks",
            "unit": "ms a step",
            "rounds": on_ranks(2, cores_for(2), _rounds, backend, rounds)[0],
        }
        for backend in ("FSDP", "ZeRO-2", "ZeRO-3")
        if can_run(2)
    ]
