"""The `Step` that a user's own `train_batch` is handed. It checks each call before making it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .checkpoint.fingerprints import fingerprint_dataset
from .data.batching import LoadedBatch
from .errors import TrainerError
from .model.passes import PassObserver
from .step import ModelFunction, Step, StepTools


class OwnStep(Step):
    is_users_own = True

    def __init__(
        self, tools: StepTools, batch: LoadedBatch, observers: Sequence[PassObserver] = ()
    ) -> None:
        super().__init__(tools, batch, observers)
        self._call_numbers = itertools.count()

    def run(self, train_batch: Callable[[Step], None]) -> None:
        with self._tools.engine.between_passes(sees_gradients=True):
            self._seed_users_code()
            train_batch(self)
        with self._checked("no more"):
            if self.result.pending:
                name = next(iter(self.result.pending))
                raise TrainerError(
                    "train_batch left gradients without an update. End it with "
                    f"{_as_written('update', name or None)}."
                )

    def backward(self, loss_fn: ModelFunction, optimizer: str | None = None) -> None:
        if not callable(loss_fn):
            raise TrainerError(
                "step.backward takes a function, which it calls on each micro-batch: "
                f"step.backward(self.training_step). It got a {type(loss_fn).__name__}."
            )
        with self._checked(_as_written("backward", optimizer), optimizer):
            super().backward(loss_fn, optimizer)

    def update(self, optimizer: str | None = None) -> bool:
        with self._checked(_as_written("update", optimizer), optimizer):
            return super().update(optimizer)

    def backward_joint(
        self, encode: ModelFunction, loss_fn: ModelFunction, optimizer: str | None = None
    ) -> None:
        with self._checked(_as_written("backward_joint", optimizer), optimizer):
            super().backward_joint(encode, loss_fn, optimizer)

    def gather(self, function: ModelFunction) -> Any:
        with self._checked("step.gather()"):
            return super().gather(function)

    def with_samples(self, samples: Iterable[Any]) -> Step:
        samples = list(samples)
        contents = [getattr(sample, "__dict__", None) or sample for sample in samples]
        digest = fingerprint_dataset(contents, None)["sha256"][:8]
        with self._checked(f"step.with_samples({digest})"):
            return super().with_samples(samples)

    @contextmanager
    def _checked(self, call: str, optimizer: str | None = None) -> Iterator[None]:
        engine = self._tools.engine
        with engine.outside_users_code():
            if calls := engine.world.describe_difference(call):
                raise TrainerError(
                    f"In step {self._batch.global_batch.step}, the ranks' train_batch made "
                    f"different calls: {calls}. Decide by values that all ranks have, such as "
                    "those of step.gather."
                )
            names = [name for name in self._tools.updaters if name]
            if optimizer is not None and optimizer not in names:
                known = ", ".join(names) or "one, without a name"
                raise TrainerError(
                    f"There is no optimizer {optimizer!r:.40}. build_optimizer returned {known}."
                )
            yield
            self._seed_users_code()

    def _seed_users_code(self) -> None:
        """What `train_batch` draws between its calls must be the same on every rank."""
        self._seed("train_batch", count=next(self._call_numbers))


def _as_written(method: str, optimizer: str | None) -> str:
    argument = "" if optimizer is None else f"optimizer={optimizer!r:.40}"
    return f"step.{method}({argument})"
