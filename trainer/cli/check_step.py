"""What `train_batch` is handed in check mode's plain loop: each call, on one whole batch."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.batching import WHOLE_BATCH
from ..data.seeding import seed_generators
from ..optim.optimizers import by_name
from ..task import overrides

ModelFunction = Callable[[Any, Any], Any]


class PlainStep:
    def __init__(self, task: Any, batch: Any, draws: set[str]) -> None:
        self._task, self._batch, self._draws = task, batch, draws
        self.applied: list[str] = []
        self._counts = {"passes": 0, "updates": 0}
        self._is_finite: dict[str, bool] = {}
        """For each optimizer whose gradients wait: whether their losses were."""

    @property
    def updated(self) -> bool:
        return bool(self.applied)

    def backward(self, loss_fn: ModelFunction, optimizer: str | None = None) -> None:
        task = self._task
        weight = task.loss_weight(self._batch) if overrides(task, "loss_weight") else 1
        if not any(weight.values() if isinstance(weight, Mapping) else [weight]):
            return
        result = self._forward(loss_fn, self._batch, 0)
        if isinstance(weight, Mapping):
            result = result if isinstance(result, Mapping) else {"loss": result}
            if not (terms := [result[k] for k in weight if weight[k] and k in result]):
                return
            result = sum(terms)
        self._backward(result, optimizer)

    def backward_joint(
        self, encode: ModelFunction, loss_fn: ModelFunction, optimizer: str | None = None
    ) -> None:
        outputs = self._forward(encode, self._batch, 0)
        self._backward(self._forward(loss_fn, outputs, WHOLE_BATCH), optimizer)

    def gather(self, function: ModelFunction) -> Any:
        with torch.no_grad():
            outputs = self._forward(function, self._batch, 0)
        self._counts["passes"] += 1
        return outputs

    def with_samples(self, samples: Iterable[Any]) -> "PlainStep":
        other, task = copy.copy(self), self._task
        seed_generators(task.config.seed, f"samples {self._counts['passes']}", task.step, 0)
        with noting_draws(self._draws, "the collator"):
            other._batch = task.collator(list(samples))
        return other

    def update(self, optimizer: str | None = None) -> bool:
        names = [name for name in self._names(optimizer) if name in self._is_finite]
        return any(list(map(self._update, names)))

    def _forward(self, function: ModelFunction, batch: Any, index: int) -> Any:
        self._seed("step", index, count=self._counts["passes"])
        with noting_draws(self._draws, "the model or its loss"):
            return function(self._task.model, batch)

    def _backward(self, result: Any, optimizer: str | None) -> None:
        task, names = self._task, self._names(optimizer)
        loss = result["loss"] if isinstance(result, Mapping) else getattr(result, "loss", result)
        is_for_one = len(names) < len(self._names(None))
        task.metric_window.begin_pass(names, is_for_one)
        task.metric_window.record(loss, 1)
        spared = set(task.model.parameters()) - set(self._held(names[0])) if is_for_one else ()
        before = {p: None if p.grad is None else p.grad.clone() for p in spared}
        loss.backward()
        for parameter, gradient in before.items():
            parameter.grad = gradient
        for name in names:
            self._is_finite[name] = self._is_finite.get(name, True) and bool(loss.isfinite())
        self._counts["passes"] += 1

    def _update(self, name: str) -> bool:
        task, held = self._task, self._held(name)
        self._seed("update", count=self._counts["updates"])
        task.updating_optimizer = name
        refusals = [callback.before_update(task) for callback in task.callbacks]
        norm = nn.utils.get_total_norm([p.grad.to_dense() for p in held if p.grad is not None])
        is_applied = self._is_finite.pop(name) and not any(refusals) and bool(norm.isfinite())
        if is_applied:
            if task.config.max_grad_norm:
                nn.utils.clip_grads_with_norm_(held, task.config.max_grad_norm, norm)
            by_name(task.optimizer)[name].step()
            task.metric_window.keep_step(norm.item(), name)
            self.applied.append(name)
        else:
            task.metric_window.drop_step(name)
        for parameter in held if self._is_finite else task.model.parameters():
            parameter.grad = None
        self._counts["updates"] += 1
        return is_applied

    def _names(self, optimizer: str | None) -> list[str]:
        return list(by_name(self._task.optimizer)) if optimizer is None else [optimizer]

    def _held(self, name: str) -> list[nn.Parameter]:
        return [p for g in by_name(self._task.optimizer)[name].param_groups for p in g["params"]]

    def _seed(self, label: str, *place: int, count: int) -> None:
        number = [count] if count else []
        seed_generators(self._task.config.seed, label, self._task.step, *place, *number)


@contextmanager
def noting_draws(draws: set[str], part: str) -> Iterator[None]:
    """Adds `part` to `draws` if it draws random numbers."""
    before = generator_states()
    yield
    if generator_states() != before:
        draws.add(part)


def generator_states() -> object:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch.get_rng_state().numpy().tobytes()
