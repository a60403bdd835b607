"""The training metrics since the last logged row."""

import math
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.batching import GlobalBatch
from ..distributed.world import World
from .peak_flops import peak_flops_of
from .worst_steps import WorstSteps

Exact = Fraction | float
"""A sum without rounding, so that it is the same whichever rank adds which value, in any order.
It is a float only once a value has been infinite or NaN."""
Sums = dict[str, tuple[Exact, Exact]]
"""For each name, the weighted total and the weight."""

_MOST_UNADDED_VALUES = 512


class Ratio(NamedTuple):
    """A scalar to log with a denominator of its own, in place of the batch's `loss_weight`."""

    total: Any
    count: Any


@dataclass(slots=True)
class _Value:
    """It adds to its name's total, and `weight` to that name's weight."""

    name: str
    value: Any
    weight: Any
    is_mean: bool

    def total(self) -> float:
        if not self.is_mean:
            return float(self.value)
        # The mean of nothing is NaN, and must add nothing.
        return float(self.value) * float(self.weight) if self.weight else 0.0


@dataclass
class _Pass:
    """What a backward pass has recorded. It is kept if an update that uses the pass is applied."""

    waits_for: list[str]
    loss_name: str
    values: list[_Value] = field(default_factory=list)
    is_kept: bool = False


class MetricWindow:
    def __init__(
        self,
        world: World,
        lengths: np.ndarray | None = None,
        flops_per_token: float | None = None,
        peak_flops: float | None = None,
    ) -> None:
        self.world, self.lengths, self.flops_per_token = world, lengths, flops_per_token
        self.peak_flops = peak_flops or peak_flops_of(world.device)
        self._passes: list[_Pass] = []
        self._unread: list[_Value] = []
        """Those that may still be tensors on the device."""
        self._kept: list[_Value] = []
        self._sums: Sums = {}
        self._gradient_norms: dict[str, float] = {}
        """By optimizer, with the latest last."""
        self._padding: Counter[str] = Counter()
        """Unlike the work that is timed, this goes on across a resume."""
        self._worst, self._step = WorstSteps(world), 0
        self.start_clock()

    # Time and work

    def start_clock(self) -> None:
        self._work: Counter[str] = Counter()
        self._started = self._idle_since = time.perf_counter()
        self._waited = 0.0

    def begin_step(self, batch: GlobalBatch) -> None:
        self._waited += time.perf_counter() - self._idle_since
        self._passes, self._unread, self._step = [], [], batch.step
        for indices in batch.micro_batches:
            self._work["samples"] += len(indices)
            if self.lengths is not None:
                lengths = self.lengths[indices]
                tokens, longest = int(lengths.sum()), int(lengths[0])
                self._work["tokens"] += tokens
                self._padding.update(real=tokens, all=longest * len(indices))

    def end_step(self) -> None:
        self._idle_since = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = time.perf_counter()
        yield
        self._started += time.perf_counter() - before

    # What a step records

    def begin_pass(self, optimizers: list[str], has_own_name: bool) -> None:
        loss_name = f"{optimizers[0]}/loss" if has_own_name else "loss"
        self._passes.append(_Pass(list(optimizers), loss_name))

    def record(self, scalars: Mapping[str, Any], weight: float | torch.Tensor) -> None:
        """Note a micro-batch's scalars, without reading them from the device."""
        if self.world.repeats_another_rank:
            return
        this_pass = self._passes[-1]
        for name, value in scalars.items():
            name = this_pass.loss_name if name == "loss" else name
            if isinstance(value, Ratio):
                entry = _Value(name, _detached(value.total), _detached(value.count), is_mean=False)
            else:
                entry = _Value(name, _detached(value), weight, is_mean=True)
            this_pass.values.append(entry)
            self._unread.append(entry)

    def read_with(self, norm: torch.Tensor) -> float:
        """Bring `norm` and all that was recorded to the host, in one wait for the device."""
        places, tensors = [], [norm]
        for entry in self._unread:
            for part in ("value", "weight"):
                tensor = getattr(entry, part)
                if isinstance(tensor, torch.Tensor) and tensor.device == norm.device:
                    places.append((entry, part))
                    tensors.append(tensor.reshape(()) if tensor.ndim else tensor)
        norms_value, *numbers = torch.stack(tensors).tolist()
        for (entry, part), number in zip(places, numbers, strict=True):
            setattr(entry, part, number)
        self._unread = []
        return norms_value

    def step_loss(self, optimizer: str = "") -> float:
        """The loss that waits for this update, over all ranks. They must all call this."""
        total, weight = self.step_loss_sums(optimizer)
        return float(total / weight) if weight else math.nan

    def step_loss_sums(self, optimizer: str) -> tuple[Exact, Exact]:
        """The same as a total and a weight, which is zero if the step has no targets."""
        losses = []
        for each in self._passes:
            if not optimizer or optimizer in each.waits_for:
                losses += [entry for entry in each.values if entry.name == each.loss_name]
        sums = _add_up(self.world.all_gather(_sums_of(losses))).values()
        return sum(total for total, _ in sums), sum(weight for _, weight in sums)

    def keep_step(self, gradient_norm: float, optimizer: str) -> None:
        self._gradient_norms.pop(optimizer, None)
        self._gradient_norms[optimizer] = gradient_norm
        self._worst.norms.append((self._step, gradient_norm))
        for each in self._passes:
            if optimizer in each.waits_for:
                each.waits_for.remove(optimizer)
                if not each.is_kept:
                    self._kept += each.values
                    for loss in each.values:
                        if loss.name == each.loss_name:
                            part = (self._step, loss.name, loss.total(), float(loss.weight))
                            self._worst.own_losses.append(part)
                each.is_kept = True
        if len(self._kept) >= _MOST_UNADDED_VALUES:
            self._add_kept()

    def note_dropped_step(self) -> None:
        self._worst.note_dropped(self._step)

    def drop_step(self, optimizer: str) -> None:
        for each in self._passes:
            if optimizer in each.waits_for:
                each.waits_for.remove(optimizer)

    # Rows and checkpoints

    def flush(self, rates: Mapping[str, float | None], skipped_steps: int) -> dict[str, float]:
        """The row to log, which empties the window. `rates` has one for each optimizer.

        All ranks must call this.
        """
        # After a resume there may be no work yet, but the checkpoint's values are still unlogged.
        if not self._work and not self._gradient_norms:
            return {}
        seconds = time.perf_counter() - self._started
        self._add_kept()
        report = (
            self._sums,
            self._waited / seconds,
            self._peak_memory_mb(),
            self._worst.own_losses,
        )
        all_sums, wait_shares, peaks, losses = zip(*self.world.all_gather(report), strict=True)
        self._worst.reduce(list(losses))

        row = {
            name: float(total / weight)
            for name, (total, weight) in _add_up(all_sums).items()
            if weight
        }
        for name, rate in rates.items():
            if rate is not None:
                row.setdefault("lr", rate)
            if rate is not None and name:
                row[f"{name}/lr"] = rate
            if f"{name}/loss" in row:
                row["loss"] = row.get("loss", 0.0) + row[f"{name}/loss"]
        for name, norm in self._gradient_norms.items():
            row["grad_norm"] = norm
            if name:
                row[f"{name}/grad_norm"] = norm
        row |= self._worst.take() | self._throughput(seconds)
        row["data_wait_share"] = max(wait_shares)
        row["peak_memory_mb"] = max(peaks)
        row["skipped_steps"] = skipped_steps

        self._sums, self._gradient_norms, self._padding = {}, {}, Counter()
        self.start_clock()
        return {f"train/{name}": value for name, value in row.items()}

    def state_dict(self) -> dict[str, Any]:
        self._add_kept()
        sums = _add_up(self.world.all_gather(self._sums))
        return {
            "sums": {
                name: [_stored(total), _stored(weight)] for name, (total, weight) in sums.items()
            },
            "grad_norms": list(self._gradient_norms.items()),
            "padding": dict(self._padding),
            "worst": self._worst.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._gradient_norms = dict(state["grad_norms"])
        self._padding = Counter(state["padding"])
        self._worst.load_state_dict(state["worst"])
        if self.world.is_main:
            for name, (total, weight) in state["sums"].items():
                self._sums[name] = (_exact(total), _exact(weight))

    def _throughput(self, seconds: float) -> dict[str, float]:
        row = {"samples_per_second": self._work["samples"] / seconds}
        if self._padding["all"]:
            row["padding_share"] = 1 - self._padding["real"] / self._padding["all"]
        if tokens := self._work["tokens"]:
            row["tokens_per_second"] = tokens / seconds
            if self.flops_per_token:
                row["flops_per_second"] = tokens * self.flops_per_token / seconds
            if self.flops_per_token and self.peak_flops:
                row["mfu"] = row["flops_per_second"] / (self.peak_flops * self.world.size)
        return row

    def _add_kept(self) -> None:
        self._sums = _add_up([self._sums, _sums_of(self._kept)])
        self._kept = []

    def _peak_memory_mb(self) -> float:
        if self.world.device.type != "cpu":
            return torch.get_device_module(self.world.device).max_memory_allocated() / 2**20
        unit = 2**20 if sys.platform == "darwin" else 2**10
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _exact(number: float | str) -> Exact:
    if isinstance(number, str) or math.isfinite(number):
        return Fraction(number)
    return number


def _stored(number: Exact) -> float | str:
    return str(number) if isinstance(number, Fraction) else number


def _sums_of(values: Iterable[_Value]) -> Sums:
    return _add_up(
        {each.name: (_exact(each.total()), _exact(float(each.weight)))} for each in values
    )


def _add_up(parts: Iterable[Sums]) -> Sums:
    sums: Sums = {}
    for part in parts:
        for name, (total, weight) in part.items():
            total_so_far, weight_so_far = sums.get(name, (0, 0))
            sums[name] = (total_so_far + total, weight_so_far + weight)
    return sums
