"""eval/loss, from the loss that a model computes whenever `eval_step` gives it the labels."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..data.evaluation import EvalBatches
from ..distributed.world import World
from .models import transformers_model_in

IGNORED_LABEL = -100


class EvaluationLoss:
    """The mean over all the targets, and so the same for any batch size."""

    def __init__(self, model: nn.Module, batches: EvalBatches) -> None:
        self._model, self._batches = model, batches
        self._base = transformers_model_in(model)
        self._losses: dict[int, tuple[torch.Tensor, torch.Tensor | int]] = {}
        """By the batch's number, each with its number of targets."""
        self._is_ambiguous = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        if self._base is None:
            yield
            return
        with self._model.register_forward_hook(self._record, with_kwargs=True):
            yield

    def mean(self, world: World) -> float | None:
        """All ranks call this."""
        if self._base is None:
            return None
        own = [(float(loss), int(targets)) for loss, targets in self._losses.values() if targets]
        if world.any(self._is_ambiguous):
            return None  # One of the calls may be a reference model's, for example.
        losses = [each for share in world.all_gather(own) for each in share]
        if not losses:
            return None
        total = math.fsum(loss * targets for loss, targets in losses)
        return total / sum(targets for _, targets in losses)

    def _record(self, model: nn.Module, args: Any, inputs: dict[str, Any], output: Any) -> None:
        loss = getattr(output, "loss", None)
        if (
            isinstance(loss, torch.Tensor)
            and loss.numel() == 1
            and not self._batches.is_at_padding()
        ):
            number = len(self._batches.rows)
            self._is_ambiguous |= number in self._losses
            self._losses[number] = (loss.detach(), self._count_targets([*args], inputs))

    def _count_targets(self, args: list[Any], inputs: dict[str, Any]) -> torch.Tensor | int:
        labels = inputs.get("labels")
        if not isinstance(labels, torch.Tensor):  # Such as the positions of an answer
            return next(len(each) for each in [*args, *inputs.values()] if torch.is_tensor(each))
        if self._base.can_generate() and not self._base.config.is_encoder_decoder:
            labels = labels[..., 1:]  # A causal model does not predict its first token.
        return (labels != IGNORED_LABEL).sum()
