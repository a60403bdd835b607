"""The training metrics since the last logged row. Values stay on the device until then."""

import math
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.batching import GlobalBatch
from ..errors import TrainerError
from ..world import World


class Ratio(NamedTuple):
    """A scalar to log with a denominator of its own, in place of the batch's `loss_weight`."""

    total: Any
    count: Any


class MetricWindow:
    def __init__(
        self, world: World, lengths: np.ndarray | None, flops_per_token: float | None
    ) -> None:
        self.world, self.lengths, self.flops_per_token = world, lengths, flops_per_token
        self._step: list[tuple[str, Any, Any, float]] = []
        """For each value recorded in this step: its name, itself, its count, and a factor."""
        self._kept: list[tuple[str, Any, Any, float]] = []
        self._new_losses: list[torch.Tensor] = []
        self._sums: dict[str, list[float]] = {}
        """For each name, the weighted total and the weight, on this rank."""
        self._gradient_norm: float | None = None
        self.start_clock()

    def start_clock(self) -> None:
        self._work: Counter[str] = Counter()
        self._started = self._idle_since = time.perf_counter()
        self._waited = 0.0

    def begin_step(self, batch: GlobalBatch) -> None:
        self._waited += time.perf_counter() - self._idle_since
        self._step, self._kept_of_step = [], 0
        for indices in batch.micro_batches:
            self._work["samples"] += len(indices)
            if self.lengths is not None:
                lengths = self.lengths[indices]
                self._work["tokens"] += int(lengths.sum())
                self._work["padded"] += int(lengths[0]) * len(indices)  # the longest is first

    def end_step(self) -> None:
        self._idle_since = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = time.perf_counter()
        yield
        self._started += time.perf_counter() - before

    def record(self, result: Any, weight: float) -> torch.Tensor:
        """Note what `training_step` returned, and give back its loss."""
        scalars = {"loss": result} if isinstance(result, torch.Tensor) else result
        loss = scalars.get("loss") if isinstance(scalars, Mapping) else None
        if not isinstance(loss, torch.Tensor):
            raise TrainerError(
                'training_step must return the loss as a tensor, or a dict with one under "loss". '
                f"It returned {type(result).__name__}."
            )
        for name, value in scalars.items():
            total, count, factor = (
                (*value, 1.0) if isinstance(value, Ratio) else (value, weight, weight)
            )
            is_tensor = isinstance(total, torch.Tensor)
            if not (
                total.numel() == 1 if is_tensor else isinstance(total, int | float | np.number)
            ):
                raise TrainerError(
                    f'training_step must return one number as "{name}", such as the batch\'s mean.'
                )
            if weight > 0 and self.world.tensor_rank == 0:  # the others compute the same values
                total = total.detach() if is_tensor else total
                self._step.append((name, total, count, factor))
                self._new_losses += [total] if name == "loss" else []
        # In fp16 the scaled loss itself could overflow.
        return loss.float() if loss.dtype.itemsize < 4 else loss

    def new_losses_are_finite(self) -> bool:
        """Of this rank's, since the last call. A loss can be infinite with a finite gradient."""
        losses, self._new_losses = self._new_losses, []
        return all(map(math.isfinite, losses))

    def step_loss(self) -> float:
        """The loss of the step in hand, over all ranks. They must all call this."""
        losses = [
            (float(v) * weight, weight) for name, v, weight, _ in self._step if name == "loss"
        ]
        total, weight = self.world.sum([sum(v for v, _ in losses), sum(w for _, w in losses)])
        return total / weight

    def keep_step(self, gradient_norm: float) -> None:
        self._gradient_norm = gradient_norm
        self._kept += self._step[self._kept_of_step :]
        self._kept_of_step = len(self._step)
        if len(self._kept) >= 512:
            self._add_kept()

    def flush(self, optimizer: torch.optim.Optimizer, skipped_steps: int) -> dict[str, float]:
        """The row to log, which empties the window. All ranks must call this."""
        if not self._work and self._gradient_norm is None:  # which a checkpoint brings back
            return {}
        seconds = time.perf_counter() - self._started
        self._add_kept()
        reports = self.world.all_gather(
            (self._sums, self._waited / seconds, self._peak_memory_mb())
        )
        sums = _add_up([report[0] for report in reports])
        row = {name: total / weight for name, (total, weight) in sums.items() if weight}
        row["lr"] = float(optimizer.param_groups[0]["lr"])
        if self._gradient_norm is not None:
            row["grad_norm"] = self._gradient_norm
        row["samples_per_second"] = self._work["samples"] / seconds
        if tokens := self._work["tokens"]:
            row["tokens_per_second"] = tokens / seconds
            row["padding_share"] = 1 - tokens / self._work["padded"]
            if self.flops_per_token:
                row["flops_per_second"] = tokens * self.flops_per_token / seconds
        row["data_wait_share"] = max(report[1] for report in reports)
        row["peak_memory_mb"] = max(report[2] for report in reports)
        row["skipped_steps"] = skipped_steps
        self._sums, self._gradient_norm = {}, None
        self.start_clock()
        return {f"train/{name}": value for name, value in row.items()}

    def state_dict(self) -> dict[str, Any]:
        self._add_kept()
        return {
            "sums": _add_up(self.world.all_gather(self._sums)),
            "grad_norm": self._gradient_norm,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._gradient_norm = state["grad_norm"]
        self._sums = _add_up([state["sums"]] if self.world.is_main else [])

    def _add_kept(self) -> None:
        kept, self._kept = self._kept, []
        for name, value, count, factor in kept:
            sums = self._sums.setdefault(name, [0.0, 0.0])
            sums[0] += float(value) * factor
            sums[1] += float(count)

    def _peak_memory_mb(self) -> float:
        if self.world.device.type != "cpu":
            return torch.get_device_module(self.world.device).max_memory_allocated() / 2**20
        unit = 2**20 if sys.platform == "darwin" else 2**10
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def _add_up(parts: list[dict[str, list[float]]]) -> dict[str, list[float]]:
    sums: dict[str, list[float]] = {}
    for part in parts:
        for name, (total, weight) in part.items():
            before = sums.get(name, [0.0, 0.0])
            sums[name] = [before[0] + total, before[1] + weight]
    return sums
