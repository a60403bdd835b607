"""Score and continue given texts with a model that is being trained, on all ranks together."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from networks.causal_lm import target_logits
from utils.data.mixture import IGNORED
from utils.data.options import DataError
from utils.data.ragged import pad

Window = tuple[list[int], list[int]]
"""A context, and the tokens after it that are scored."""


class Score(NamedTuple):
    """Of one token, in nats."""

    log_probability: float
    entropy: float
    is_likeliest: bool


def tokens_of(trainer: Any, text: str) -> list[int]:
    tokens = [int(token) for token in trainer.text_tokenizer.encode([text])[0]]
    if -1 in tokens:
        unknown = text[tokens.index(-1)]
        raise DataError(f"The model has no token for {unknown!r} in {text[:40]!r}. Leave that out.")
    return tokens


def windows_over(tokens: list[int], first: int, longest: int, stride: int) -> list[Window]:
    """Each token is scored once, `stride` at a time, after as many others as fit."""
    text, windows, start = [first, *tokens], list[Window](), 1
    while start < len(text):
        end = min(len(text), start + (stride if windows else longest))
        windows.append((text[max(0, end - longest - 1) : start], text[start:end]))
        start = end
    return windows


def score(trainer: Any, windows: list[Window]) -> list[list[Score]]:
    return on_all_ranks(
        trainer, partial(_score_batch, trainer), windows, lambda w: len(w[0] + w[1])
    )


def on_all_ranks(
    trainer: Any, work: Callable[[Any, list[Any]], list[Any]], items: list[Any], size_of: Any = len
) -> list[Any]:
    """`work(model, batch)` gives a result for each item. The batches do not depend on the ranks."""
    world, config = trainer.world, trainer.config
    size = config.eval_batch_size or config.micro_batch_size or config.global_batch_size
    order = sorted(range(len(items)), key=lambda index: -size_of(items[index]))
    batches = [order[start : start + size] for start in range(0, len(order), size)]

    def own_share(model: Any) -> dict[int, Any]:
        results: dict[int, Any] = {}
        for start in range(0, len(batches), world.data_size):
            # A rank that has run out repeats the last, as a sharded model needs every rank.
            batch = batches[min(start + world.data_rank, len(batches) - 1)]
            results |= zip(batch, work(model, [items[index] for index in batch]), strict=True)
        return results

    shares = world.all_gather(trainer.run_model(own_share))
    results = {index: result for share in shares for index, result in share.items()}
    return [results[index] for index in range(len(items))]


def _score_batch(trainer: Any, model: Any, windows: list[Window]) -> list[list[Score]]:
    kept = slice(-trainer.longest_input(), None)
    inputs = [np.array([*context, *scored][:-1][kept]) for context, scored in windows]
    targets = [np.array([*[IGNORED] * (len(a) - 1), *b][kept]) for a, b in windows]
    batch = {"input_ids": pad(inputs, 0), "targets": pad(targets, IGNORED)}
    batch = {name: values.to(trainer.device) for name, values in batch.items()}
    logits, scores = target_logits(model, batch), []
    for own, (_, scored) in zip(logits.split([len(b) for _, b in windows]), windows, strict=True):
        logs, wanted = own.float().log_softmax(-1), torch.tensor(scored, device=own.device).long()
        columns = (
            logs.gather(1, wanted[:, None])[:, 0],
            torch.special.entr(logs.exp()).sum(-1),
            logs.argmax(-1) == wanted,
        )
        scores.append([Score(*row) for row in zip(*(c.tolist() for c in columns), strict=True)])
    return scores
