"""The training metrics since the last logged row. Values stay on the device until then."""

import math
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.batching import GlobalBatch
from ..distributed.world import World
from ..errors import TrainerError
from ..optim.optimizers import by_name
from .peak_flops import peak_flops_of


class Ratio(NamedTuple):
    """A scalar to log with a denominator of its own, in place of the batch's `loss_weight`."""

    total: Any
    count: Any


Value = tuple[str, Any, Any, float]
"""A recorded value's name, itself, its count, and a factor."""


@dataclass
class _Pass:
    """What a backward pass has recorded. It is kept if an update that uses the pass is applied."""

    waits_for: list[str]
    loss_name: str = "loss"
    values: list[Value] = field(default_factory=list)
    is_kept: bool = False


class MetricWindow:
    def __init__(
        self,
        world: World,
        lengths: np.ndarray | None,
        flops_per_token: float | None,
        peak_flops: float | None = None,
    ) -> None:
        self.world, self.lengths, self.flops_per_token = world, lengths, flops_per_token
        self.peak_flops = peak_flops or peak_flops_of(world.device)
        self.passes: list[_Pass] = []
        self._kept: list[Value] = []
        self.unchecked_losses: list[torch.Tensor] = []
        self._sums: dict[str, list[float]] = {}
        """For each name, the weighted total and the weight, on this rank."""
        self._gradient_norms: dict[str, float] = {}
        """By optimizer, with the latest last."""
        self._padding: Counter[str] = Counter()
        """Unlike the work that is timed, this goes on across a resume."""
        self.start_clock()

    def start_clock(self) -> None:
        self._work: Counter[str] = Counter()
        self._started = self._idle_since = time.perf_counter()
        self._waited = 0.0

    def begin_step(self, batch: GlobalBatch) -> None:
        self._waited += time.perf_counter() - self._idle_since
        self.passes, self.unchecked_losses = [], []
        for indices in batch.micro_batches:
            self._work["samples"] += len(indices)
            if self.lengths is not None:
                lengths = self.lengths[indices]
                self._work["tokens"] += int(lengths.sum())
                # The longest is first.
                self._padding.update(real=int(lengths.sum()), all=int(lengths[0]) * len(indices))

    def end_step(self) -> None:
        self._idle_since = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = time.perf_counter()
        yield
        self._started += time.perf_counter() - before

    def begin_pass(self, optimizers: list[str], has_own_name: bool) -> None:
        loss_name = f"{optimizers[0]}/loss" if has_own_name else "loss"
        self.passes.append(_Pass(list(optimizers), loss_name))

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
                if name == "loss":
                    self.unchecked_losses.append(total)
                    name = self.passes[-1].loss_name
                self.passes[-1].values.append((name, total, count, factor))
        # In fp16 the scaled loss itself could overflow.
        return loss.float() if loss.dtype.itemsize < 4 else loss

    def new_losses_are_finite(self) -> bool:
        """Of this rank's, since the last call. A loss can be infinite with a finite gradient."""
        losses, self.unchecked_losses = self.unchecked_losses, []
        return all(map(math.isfinite, losses))

    def read_with(self, *others: torch.Tensor) -> list[float]:
        """Bring `others` and the last pass's values to the host, in one wait for the device."""
        latest, device = self.passes[-1], others[0].device

        def is_there(value: Any) -> bool:
            return isinstance(value, torch.Tensor) and value.device == device

        parts: list[Any] = [part for value in latest.values for part in value]
        own = [part.reshape(()) for part in parts if is_there(part)]
        numbers = torch.stack([*own, *others]).tolist()
        read = iter(numbers)
        values: Any = [tuple(next(read) if is_there(x) else x for x in v) for v in latest.values]
        latest.values = values
        return numbers[len(own) :]

    def step_loss(self, optimizer: str = "") -> float:
        """The loss that waits for this update, over all ranks. They must all call this."""
        losses = [
            (float(value) * weight, weight)
            for each in self.passes
            if optimizer in each.waits_for or not optimizer
            for name, value, weight, _ in each.values
            if name == each.loss_name
        ]
        total, weight = self.world.sum([sum(v for v, _ in losses), sum(w for _, w in losses)])
        return total / weight

    def keep_step(self, gradient_norm: float, optimizer: str = "") -> None:
        self._gradient_norms.pop(optimizer, None)
        self._gradient_norms[optimizer] = gradient_norm
        for each in self.passes:
            if optimizer in each.waits_for and not each.is_kept:
                self._kept += each.values
                each.is_kept = True
        self.drop_step(optimizer)
        if len(self._kept) >= 512:
            self._add_kept()

    def drop_step(self, optimizer: str = "") -> None:
        for each in self.passes:
            if optimizer in each.waits_for:
                each.waits_for.remove(optimizer)

    def flush(self, optimizer: Any, skipped_steps: int) -> dict[str, float]:
        """The row to log, which empties the window. All ranks must call this."""
        if not self._work and not self._gradient_norms:  # which a checkpoint brings back
            return {}
        seconds = time.perf_counter() - self._started
        self._add_kept()
        reports = self.world.all_gather(
            (self._sums, self._waited / seconds, self._peak_memory_mb())
        )
        sums = _add_up([report[0] for report in reports])
        row = {name: total / weight for name, (total, weight) in sums.items() if weight}
        for name, each in by_name(optimizer).items():
            rate = float(each.param_groups[0]["lr"])
            row.setdefault("lr", rate)
            if name:
                row[f"{name}/lr"] = rate
            if f"{name}/loss" in row:
                row["loss"] = row.get("loss", 0.0) + row[f"{name}/loss"]
        for name, norm in self._gradient_norms.items():
            row["grad_norm"] = row[f"{name}/grad_norm".lstrip("/")] = norm
        row["samples_per_second"] = self._work["samples"] / seconds
        if self._padding["all"]:
            row["padding_share"] = 1 - self._padding["real"] / self._padding["all"]
        if tokens := self._work["tokens"]:
            row["tokens_per_second"] = tokens / seconds
            if self.flops_per_token:
                row["flops_per_second"] = tokens * self.flops_per_token / seconds
            if self.flops_per_token and self.peak_flops:
                row["mfu"] = row["flops_per_second"] / (self.peak_flops * self.world.size)
        row["data_wait_share"] = max(report[1] for report in reports)
        row["peak_memory_mb"] = max(report[2] for report in reports)
        row["skipped_steps"] = skipped_steps
        self._sums, self._gradient_norms, self._padding = {}, {}, Counter()
        self.start_clock()
        return {f"train/{name}": value for name, value in row.items()}

    def state_dict(self) -> dict[str, Any]:
        self._add_kept()
        return {
            "sums": _add_up(self.world.all_gather(self._sums)),
            "grad_norms": list(self._gradient_norms.items()),
            "padding": dict(self._padding),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        in_format_1 = [] if state.get("grad_norm") is None else [("", state["grad_norm"])]
        self._gradient_norms = dict(state.get("grad_norms", in_format_1))
        self._padding = Counter(state.get("padding", {}))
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
