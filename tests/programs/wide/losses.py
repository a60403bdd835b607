"""Each loss is a function of the logits and the batch, with what it counts for `loss_weight`.

The logits are [rows, tokens, classes]. A batch has a `label` for each row, which is `partial` with
some ignored, and `tokens`, whose padding is ignored.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

CLASSES, IGNORED = 4, -100
WEIGHTS = torch.tensor([1.0, 5.0, 0.5, 2.0])
SOME_WEIGHTS = torch.tensor([0.0, 3.0, 0.0, 1.0])


class Loss(NamedTuple):
    function: Callable[[torch.Tensor, Any], Any]
    counts: Callable[[Any], Any] = lambda batch: len(batch["label"])


def _errors(logits: torch.Tensor, batch: Any) -> torch.Tensor:
    return (logits[:, 0] - F.one_hot(batch["label"], CLASSES)).square().mean(1)


def _of_tokens(logits: torch.Tensor, batch: Any, **options: Any) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), batch["tokens"].flatten(), **options)


def _of_rows(logits: torch.Tensor, batch: Any, key: str = "label", **options: Any) -> torch.Tensor:
    return F.cross_entropy(logits[:, 0], batch[key], **options)


def _tokens(batch: Any) -> torch.Tensor:
    return (batch["tokens"] != IGNORED).sum()


def _labelled(batch: Any) -> torch.Tensor:
    return (batch["partial"] != IGNORED).sum()


def _class_weights(batch: Any) -> torch.Tensor:
    return WEIGHTS[batch["label"]].sum()


def _guarded(logits: torch.Tensor, batch: Any) -> torch.Tensor:
    return _of_rows(logits, batch, "partial") if _labelled(batch) else logits.sum() * 0


def _mean_of_each_row(logits: torch.Tensor, batch: Any) -> torch.Tensor:
    losses = F.cross_entropy(logits.mT, batch["tokens"], reduction="none")
    return (losses.sum(1) / (batch["tokens"] != IGNORED).sum(1)).mean()


def _two_means(logits: torch.Tensor, batch: Any) -> dict[str, torch.Tensor]:
    return {"of_tokens": _of_tokens(logits, batch), "of_rows": _errors(logits, batch).mean()}


def _in_batch_negatives(logits: torch.Tensor, batch: Any) -> torch.Tensor:
    similarities = logits[:, 0, :3] @ batch["x"][:, 0].T
    return F.cross_entropy(similarities, torch.arange(len(logits)))


def _dice(logits: torch.Tensor, batch: Any) -> torch.Tensor:
    chances, wanted = logits[:, 0].softmax(1), F.one_hot(batch["label"], CLASSES)
    return 1 - (2 * (chances * wanted).sum(0) / (chances + wanted).sum(0)).mean()


SOUND = {
    "squared": Loss(lambda z, b: _errors(z, b).mean()),
    "binary": Loss(
        lambda z, b: F.binary_cross_entropy_with_logits(
            z[:, 0], F.one_hot(b["label"], CLASSES).float(), pos_weight=WEIGHTS
        )
    ),
    "smoothed": Loss(lambda z, b: _of_rows(z, b, label_smoothing=0.1)),
    "mean_of_each_row": Loss(_mean_of_each_row),
    "cancelling": Loss(lambda z, b: (z[:, 0, 0] + 300).mean() - (z[:, 0, 1] * 0.9 + 300).mean()),
}
WITH_DENOMINATOR = {
    "cross_entropy": Loss(_of_rows),
    "class_weights": Loss(lambda z, b: _of_rows(z, b, weight=WEIGHTS), _class_weights),
    "zero_weights": Loss(
        lambda z, b: _of_rows(z, b, weight=SOME_WEIGHTS), lambda b: SOME_WEIGHTS[b["label"]].sum()
    ),
    "ignored": Loss(lambda z, b: _of_rows(z, b, "partial"), _labelled),
    "guarded": Loss(_guarded, _labelled),
    "tokens": Loss(_of_tokens, _tokens),
    "weighted_grid": Loss(
        lambda z, b: F.nll_loss(z.mT.log_softmax(1), b["tokens"], WEIGHTS),
        lambda b: WEIGHTS[b["tokens"][b["tokens"] != IGNORED]].sum(),
    ),
    "model_output": Loss(lambda z, b: SimpleNamespace(loss=_of_tokens(z, b), logits=z), _tokens),
    "in_a_dict": Loss(lambda z, b: {"loss": _of_tokens(z, b).mean(), "top": z.max()}, _tokens),
}
NEEDS_LOSS_WEIGHT = {
    "masked_mean": Loss(lambda z, b: _of_tokens(z, b, reduction="sum") / _tokens(b), _tokens),
    "weighted_mean": Loss(
        lambda z, b: (_errors(z, b) * WEIGHTS[b["label"]]).sum() / _class_weights(b), _class_weights
    ),
    "smoothed_tokens": Loss(lambda z, b: _of_tokens(z, b, label_smoothing=0.1), _tokens),
    "scaled": Loss(lambda z, b: 0.5 * _of_rows(z, b, weight=WEIGHTS), _class_weights),
    "two_means": Loss(_two_means, lambda b: {"of_tokens": _tokens(b), "of_rows": len(b["label"])}),
}
NO_LOSS_WEIGHT_HELPS = {
    "sum": Loss(lambda z, b: _errors(z, b).sum()),
    "root": Loss(lambda z, b: _errors(z, b).mean().sqrt()),
    "in_batch_negatives": Loss(_in_batch_negatives),
    "rolled_negatives": Loss(lambda z, b: _of_rows(z - 0.5 * z.roll(1, 0), b)),
    "dice": Loss(_dice),
    "unmasked_padding": Loss(lambda z, b: F.cross_entropy(z.mean(1), b["label"])),
}
LOSSES = SOUND | WITH_DENOMINATOR | NEEDS_LOSS_WEIGHT | NO_LOSS_WEIGHT_HELPS
