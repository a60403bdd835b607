"""Scheduler dicts: the built-in ones, and the rule for when a scheduler is stepped."""

import bisect
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from ..config import TrainConfig, better_direction
from ..errors import TrainerError
from ..messages import notice, warn
from ..torch_internals import mark_as_stepped

_FOR_CYCLES = {"cycles", "rewarmup", "peak_factor"}
_ARGUMENTS = {
    "linear": _FOR_CYCLES,
    "cosine": _FOR_CYCLES,
    "wsd": {"decay", *_FOR_CYCLES},
    "cooldown": {"steps", "shape", "from_step", "from_update", "from_rate"},
}


def scheduler_from_flags(
    optimizer: Optimizer, total_steps: int | None, config: TrainConfig
) -> dict[str, Any] | None:
    if None in rates_of(optimizer):
        if config.scheduler == "constant" and not config.warmup:
            return None
        raise TrainerError(
            f"{type(optimizer).__name__} has a group without a learning rate, which --scheduler "
            "and --warmup cannot move. Use --scheduler constant --warmup 0, or give it a rate."
        )
    described = {"scheduler": named_scheduler(optimizer, total_steps, config), "interval": "step"}
    if config.scheduler == "plateau":
        described["monitor"] = config.monitor or "eval/loss"
    return described


def named_scheduler(optimizer: Optimizer, total_steps: int | None, config: TrainConfig) -> Any:
    """The torch scheduler that --scheduler, --warmup and --min_learning_rate describe."""
    name, arguments = config.scheduler, config.scheduler_args
    needs_total = 0 < config.warmup < 1 or name in ("linear", "cosine", "one_cycle", "wsd")
    if total_steps is None and needs_total:
        raise TrainerError("This schedule needs the run's length. For a stream, set --max_steps.")
    total = total_steps or 0
    warmup = round(config.warmup * total if config.warmup < 1 else config.warmup)
    if total_steps is not None and warmup > total_steps:
        notice(f"the warm-up of {warmup} steps outlasts the run's {total_steps}.")
    if name == "plateau":
        try:
            return WarmedPlateau(
                optimizer,
                warmup,
                mode=better_direction(config),
                min_lr=config.min_learning_rate,
                **arguments,
            )
        except (TypeError, ValueError) as error:
            raise TrainerError(f"Cannot use --scheduler_args {arguments}: {error}") from None

    if unknown := set(arguments) - _ARGUMENTS.get(name, set()):
        raise TrainerError(f"--scheduler {name} takes no {', '.join(unknown)} in --scheduler_args.")
    floor = config.min_learning_rate / config.learning_rate if config.learning_rate else 0.0
    if name == "one_cycle":
        curve = _one_cycle(warmup or 0.3 * total, total, floor)
    elif name == "cooldown":
        curve = _cooldown(arguments, optimizer.param_groups[0]["lr"], floor)
    elif arguments.keys() & _FOR_CYCLES:
        curve = _in_cycles(name, warmup, total, floor, arguments)
    else:
        curve = _warm_then_decay(name, warmup, total, floor, arguments.get("decay", 0.2))
    scheduler = OneCurve(optimizer, curve)
    scheduler.constant_from = max(1, warmup) if name == "constant" else math.inf
    return scheduler


def _warm_then_decay(
    name: str, warmup: int, total: int, floor: float, decay: float
) -> Callable[[int], float]:
    decay_steps = decay * total if decay < 1 else decay

    def factor(updates: int) -> float:
        if updates < warmup:
            return (updates + 1) / warmup
        if name == "constant":
            return 1.0
        if name == "inverse_sqrt":
            return max(floor, math.sqrt(max(1, warmup) / (updates + 1)))
        start = max(warmup, total - decay_steps) if name == "wsd" else warmup
        done = min(1.0, max(0.0, (updates - start) / max(1, total - start)))
        return _cosine(1.0, floor, done) if name == "cosine" else 1 - (1 - floor) * done

    return factor


def _in_cycles(
    name: str, warmup: int, total: int, floor: float, arguments: dict[str, Any]
) -> Callable[[int], float]:
    """The same curve in each, after a warm-up from the floor to a peak that may be lower."""
    cycles, shrink = arguments.get("cycles"), arguments.get("peak_factor", 1.0)
    again = arguments.get("rewarmup", warmup)
    if type(cycles) is not int or not 1 <= cycles <= total:
        raise TrainerError(f"--scheduler_args needs cycles, a whole number from 1 to {total}.")
    if not (isinstance(shrink, int | float) and shrink > 0 and type(again) is int and again >= 0):
        raise TrainerError("In --scheduler_args, peak_factor is above 0, and rewarmup is in steps.")
    if max(warmup, again) >= total // cycles:
        raise TrainerError(f"A cycle of {total // cycles} steps is no longer than its warm-up.")
    starts = [number * total // cycles for number in range(cycles + 1)]

    def factor(updates: int) -> float:
        number = min(cycles, bisect.bisect(starts, updates)) - 1
        length, within = starts[number + 1] - starts[number], updates - starts[number]
        rise, peak = again if number else warmup, max(floor, shrink**number)
        if number and within < rise:
            return floor + (peak - floor) * (within + 1) / rise
        curve = _warm_then_decay(name, rise, length, floor / peak, arguments.get("decay", 0.2))
        return peak * curve(within)

    return factor


def _cooldown(arguments: dict[str, Any], rate: float, floor: float) -> Callable[[int], float]:
    """cooldown.py has put its start among the arguments."""
    if (shape := arguments.get("shape", "linear")) not in ("linear", "sqrt"):
        raise TrainerError(f"A cool-down's shape is linear or sqrt, not {shape}.")
    start = arguments["from_rate"] / rate

    def factor(updates: int) -> float:
        done = min(1.0, max(0.0, (updates - arguments["from_update"]) / arguments["steps"]))
        return start + (floor - start) * (math.sqrt(done) if shape == "sqrt" else done)

    return factor


def _one_cycle(rise: float, total: int, floor: float) -> Callable[[int], float]:
    """The rates of torch's OneCycleLR, with a floor, and with the momentum left alone."""
    peak = rise - 1

    def factor(updates: int) -> float:
        if updates < peak:
            return _cosine(max(floor, 1 / 25), 1.0, updates / peak)
        done = min(1.0, (updates - peak) / max(1e-9, total - 1 - peak))
        return _cosine(1.0, max(floor, 1 / 25e4), done)

    return factor


def _cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


class OneCurve(LambdaLR):
    """One curve for every parameter group, also for a group that is added during the run."""

    constant_from = math.inf
    """From this step on it leaves the rates alone, as a loop without a scheduler would."""

    def step(self, epoch: int | None = None) -> None:
        if self.last_epoch + 1 < self.constant_from:
            super().step(epoch)
        else:
            self.last_epoch += 1

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_lr(self) -> list[Any]:
        factor = self.lr_lambdas[0](self.last_epoch)
        added = self.optimizer.param_groups[len(self.base_lrs) :]
        peaks = [*self.base_lrs, *(group.setdefault("initial_lr", group["lr"]) for group in added)]
        return [peak * factor for peak in peaks]


class WarmedPlateau(ReduceLROnPlateau):
    """Torch's plateau scheduler, after a linear warm-up."""

    def __init__(self, optimizer: Optimizer, warmup: int, **arguments: Any) -> None:
        super().__init__(optimizer, **arguments)
        self.warmup = warmup
        self.peaks = [float(group["lr"]) for group in optimizer.param_groups]

    def warm(self, updates: int) -> None:
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=False):
            _set_rate(group, peak * min(1.0, (updates + 1) / max(1, self.warmup)))


class Schedule:
    """Steps a scheduler dict's scheduler.

    Its state is its history, which a resumed run plays to a new scheduler. So any scheduler
    resumes without a pickle, and a changed rate or run length takes effect.
    """

    def __init__(self, described: Mapping[str, Any] | None, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        # A resumed run replays the scheduler's history before the optimizer has taken a step.
        mark_as_stepped(optimizer)
        described = _checked(described, optimizer)
        self.scheduler: Any = described.get("scheduler")
        self.interval: str = described.get("interval", "step")
        self.frequency: int = described.get("frequency", 1)
        self.monitor: str | None = described.get("monitor")
        self.name: str | None = described.get("name")
        """Another name to log the rate under."""
        self.is_strict: bool = described.get("strict", True)
        """Whether a monitor that is not logged is an error."""
        self.has_warned = False
        self.updates = self.epochs = 0
        self.fresh_value: float | None = None
        self.values: list[float] = []
        self._warmup = self.scheduler.warmup if isinstance(self.scheduler, WarmedPlateau) else 0
        if self._warmup:
            described["scheduler"].warm(0)
        self._first_rates = self._scheduled_rates = self._rates()
        self._scheduler_steps = 0
        self._edits: dict[int, tuple[int, float]] = {}
        """By group, the last rate that other code set, and the scheduler's steps until then."""

    def stop_driving(self) -> None:
        """For an optimizer that stands in for a later one, which the scheduler never drove."""
        self.scheduler, self._warmup = None, 0

    def named_rate(self) -> dict[str, float]:
        rate = self._rates()[0]
        return {f"train/{self.name}": rate} if self.name and rate is not None else {}

    def observe(self, metrics: Mapping[str, float]) -> None:
        if self.monitor is not None and self.monitor in metrics:
            self.fresh_value = metrics[self.monitor]

    def advance(self, updated: bool, ends_epoch: bool) -> None:
        self._note_edits()
        self.updates += updated
        self.epochs += ends_epoch
        ends_interval = updated if self.interval == "step" else ends_epoch
        if self.updates < self._warmup:
            self.scheduler.warm(self.updates)
            self.fresh_value = None
        elif ends_interval and self._count() % self.frequency == 0:
            if self.monitor is None:
                self._step()
            elif self.fresh_value is not None:
                self.values.append(self.fresh_value)
                self._step(self.fresh_value)
                self.fresh_value = None
        self._scheduled_rates = self._rates()

    def state_dict(self) -> dict[str, Any]:
        self._note_edits()
        return {
            "updates": self.updates,
            "epochs": self.epochs,
            "monitor": self.monitor,
            "values": list(self.values),
            "fresh_value": self.fresh_value,
            "rates": self._rates(),
            "first_rates": self._first_rates,
            "edits": self._edits,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates, self.epochs = state["updates"], state["epochs"]
        if self._warmup:
            self.scheduler.warm(self.updates)
        for group, (position, rate) in state["edits"].items():
            # A new --learning_rate scales the edit too.
            if group < len(self._first_rates):
                before, first = state["first_rates"][group], self._first_rates[group]
                scale = first / before if before and first is not None else 1.0
                self._edits[group] = (position, rate * scale)
        history: list[tuple[float, ...]] = []
        if self.monitor is None:
            history = [()] * (self._count() // self.frequency)
        elif self.monitor == state["monitor"]:
            self.values, self.fresh_value = state["values"], state["fresh_value"]
            history = [(value,) for value in self.values]
        for value in history:
            self._repeat_edits()
            self._step(*value)
        self._repeat_edits()
        self._scheduled_rates = now = self._rates()
        if any(rate != saved for rate, saved in zip(now, state["rates"], strict=False)):
            rates = [", ".join(map(_as_text, each)) for each in (now, state["rates"])]
            notice("the learning rate goes on from {}, where it stood at {}.".format(*rates))

    def _note_edits(self) -> None:
        rates = self._rates()
        for group, (rate, scheduled) in enumerate(zip(rates, self._scheduled_rates, strict=False)):
            if rate is not None and rate != scheduled:
                self._edits[group] = (self._scheduler_steps, rate)
                if (
                    isinstance(self.scheduler, OneCurve)
                    and self.scheduler.constant_from > self.updates + 1
                ):
                    warn(
                        "the learning rate was set by hand, but --scheduler or --warmup "
                        "sets it anew after each step.",
                        once=True,
                    )
        self._scheduled_rates = rates

    def _repeat_edits(self) -> None:
        for group, (position, rate) in self._edits.items():
            if position == self._scheduler_steps:
                _set_rate(self.optimizer.param_groups[group], rate)

    def _count(self) -> int:
        return self.updates if self.interval == "step" else self.epochs

    def _rates(self) -> list[float | None]:
        return rates_of(self.optimizer)

    def _step(self, *value: float) -> None:
        self._scheduler_steps += 1
        if self.scheduler is not None:
            self.scheduler.step(*value)


def rates_of(optimizer: Optimizer) -> list[float | None]:
    """Of each group. One that finds its own step size, as Adafactor can, has None."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    return [None if rate is None else float(rate) for rate in rates]


def _set_rate(group: dict[str, Any], rate: float) -> None:
    """An optimizer that holds its rate in a tensor needs it to stay that tensor."""
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def _as_text(rate: float | None) -> str:
    return "none" if rate is None else f"{rate:.3g}"


def _checked(described: Any, optimizer: Optimizer) -> dict[str, Any]:
    if described is None:
        return {}
    form = '{"scheduler": s, "interval": "step" or "epoch", "frequency": 1, "monitor": None}'
    if hasattr(described, "step") and not isinstance(described, Optimizer):
        described = {"scheduler": described}
    if not isinstance(described, Mapping) or not hasattr(described.get("scheduler"), "step"):
        raise TrainerError(f"build_scheduler must return None, a scheduler, or a dict like {form}.")
    if unknown := set(described) - {
        "scheduler",
        "interval",
        "frequency",
        "monitor",
        "name",
        "strict",
    }:
        raise TrainerError(f"Unknown key {', '.join(unknown)} in the scheduler dict. It is {form}.")
    if described.get("interval", "step") not in ("step", "epoch"):
        raise TrainerError(
            f'The scheduler\'s interval is "step" or "epoch", not {described["interval"]!r}.'
        )
    frequency = described.get("frequency", 1)
    if type(frequency) is not int or frequency < 1:
        raise TrainerError(
            f"The scheduler's frequency is a whole number from 1, not {frequency!r}."
        )
    scheduler = described["scheduler"]
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise TrainerError(
            "The scheduler drives another optimizer than build_scheduler's argument."
        )

    arguments = inspect.signature(scheduler.step).parameters
    takes_value = isinstance(scheduler, ReduceLROnPlateau) or bool(set(arguments) - {"epoch"})
    if isinstance(scheduler, ReduceLROnPlateau) and not described.get("monitor"):
        raise TrainerError(
            'A plateau scheduler needs a "monitor" in its dict, such as "eval/loss".'
        )
    if described.get("monitor") and not takes_value:
        notice(f"{type(scheduler).__name__} takes no metric, so its monitor is not used.")
        return {**described, "monitor": None}
    return dict(described)
