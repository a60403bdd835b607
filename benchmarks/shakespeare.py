"""Training time to a held-out loss of 1.88, beside a plain loop with nanoGPT's CPU recipe."""

import math
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from tasks.pretrain import Pretrain, PretrainConfig
from trainer import CPUTrainer, DDPTrainer

from .processes import Clock, cores_for, on_ranks, own_device
from .report import Table, alternate

NEEDS, ROUNDS, GOAL = ["tiny_shakespeare.txt"], 3, 1.88
PLAIN_STEPS, OWN_STEPS, BATCH, CONTEXT, WIDTH = 2000, 560, 12, 64, 128


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        linear, norm = partial(nn.Linear, bias=False), partial(nn.LayerNorm, WIDTH, bias=False)
        self.attend = nn.Sequential(norm(), linear(WIDTH, 3 * WIDTH))
        self.project = linear(WIDTH, WIDTH)
        self.widen = nn.Sequential(norm(), linear(WIDTH, 4 * WIDTH), nn.GELU())
        self.project_down = linear(4 * WIDTH, WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(hidden).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.project(mixed.transpose(1, 2).flatten(2))
        return hidden + self.project_down(self.widen(hidden))


class _GPT2(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(*(_Block() for _ in range(4)), nn.LayerNorm(WIDTH, bias=False))
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02 / math.sqrt(8 if "project" in name else 1))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        logits = (
            self.body(self.tokens(windows[:, :-1]) + self.positions.weight) @ self.tokens.weight.T
        )
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def _plain(path: Path) -> tuple[float, float]:
    torch.manual_seed(0)
    kinds, tokens = torch.tensor(list(path.read_bytes())).unique(return_inverse=True)
    train, held = tokens.to(own_device()).tensor_split([int(len(tokens) * 0.9)])
    model, windows = _GPT2(len(kinds)).to(own_device()), train.unfold(0, CONTEXT + 1, 1)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer, start = torch.optim.AdamW(groups, betas=(0.9, 0.99)), time.perf_counter()
    for step in range(PLAIN_STEPS):
        cosine = (1 + math.cos(math.pi * (step - 100) / (PLAIN_STEPS - 100))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / 100 if step < 100 else 1e-4 + 9e-4 * cosine
        model(windows[torch.randint(len(windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return seconds, model(held.unfold(0, CONTEXT + 1, CONTEXT)).item()


def _samestep(path: Path) -> tuple[float, float]:
    clock = Clock(0, OWN_STEPS)
    backend = DDPTrainer if torch.cuda.is_available() else CPUTrainer
    job: Any = type("Job", (Pretrain, backend), {"build_callbacks": lambda self: [clock]})
    config = PretrainConfig(train_data=str(path), max_steps=OWN_STEPS, micro_batch_size=BATCH)
    loss = job(config).fit()["eval/loss"]
    if loss > GOAL:
        raise RuntimeError(
            f"{OWN_STEPS} steps reached only {loss:.3f}, so their time says nothing."
        )
    return clock.seconds, loss


def measure(data: Path, rounds: int) -> list[Table]:
    loops = {f"plain loop, {PLAIN_STEPS} steps": _plain, f"samestep, {OWN_STEPS} steps": _samestep}
    runs = {
        name: partial(on_ranks, 1, cores_for(1), loop, data / NEEDS[0])
        for name, loop in loops.items()
    }
    values = alternate(runs, rounds)
    seconds = {name: [ranks[0][0] for ranks in values[name]] for name in loops}
    losses = [[name, f"{values[name][0][0][1]:.3f}"] for name in loops]
    return [
        {"title": "Tiny Shakespeare", "unit": "s", "rounds": seconds},
        {"title": "The held-out loss reached", "rows": [["", "loss"], *losses]},
    ]
