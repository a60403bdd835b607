"""Note which parts of the user's program draw from the global random number generators.

The generators are seeded for each micro-batch, so such a part gets other numbers on a whole batch.
A difference that follows from this is no fault.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from ...callbacks import Callback
from ...step import Step
from ...trainer import Trainer
from .dataset_wrapper import DatasetWrapper, loads_whole_micro_batches

DATASET = "the dataset"
COLLATOR = "the collator"
MODEL = "the model or its loss"
EVALUATION = "the evaluation"

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
ModelFunction = Callable[[Any, Any], Any]


class DrawWatcher(Callback):
    """Wraps each part, and adds its name to `draws` if the generators move while it runs."""

    def __init__(self, draws: set[str]) -> None:
        self.draws = draws

    def wrap_methods(self, trainer: Trainer) -> None:
        """Call this before `fit`, which may look the methods up before any callback starts."""
        if type(trainer).train_batch is Trainer.train_batch:
            vars(trainer).update(training_step=self.watch(MODEL, trainer.training_step))
        else:
            vars(trainer).update(train_batch=self._watch_own_step(trainer.train_batch))
        evaluation = _WatchedEvaluation(trainer, self.draws)
        vars(trainer).update(eval_loop=evaluation.eval_loop, gather=evaluation.gather)

    def on_start(self, trainer: Trainer) -> None:
        fetcher = trainer.train_fetcher
        fetcher.collate = self.watch(COLLATOR, fetcher.collate)
        if not fetcher.is_stream:  # A stream is read before the split, so it draws alike anyway.
            fetcher.dataset = DatasetWrapper(fetcher.dataset, self.watch(DATASET, _load_samples))

    def watch(
        self, part: str, function: Callable[Arguments, Result]
    ) -> Callable[Arguments, Result]:
        def watched(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            before = _generator_states()
            result = function(*args, **kwargs)
            if _generator_states() != before:
                self.draws.add(part)
            return result

        return watched

    def _watch_own_step(self, train_batch: Callable[[Any], None]) -> Callable[[Step], None]:
        @wraps(train_batch)
        def watched(step: Step) -> None:
            train_batch(_WatchedStep(step, partial(self.watch, MODEL)))

        return watched


class _WatchedStep:
    """What the user's own `train_batch` is handed: the step, which gets its functions wrapped.

    What `train_batch` draws between its calls does not count, as no split changes that.
    """

    def __init__(self, step: Step, watch: Callable[[ModelFunction], ModelFunction]) -> None:
        self._step = step
        self._watch = watch

    def backward(self, loss_fn: ModelFunction, optimizer: str | None = None) -> None:
        self._step.backward(self._watch(loss_fn), optimizer)

    def backward_joint(
        self, encode: ModelFunction, loss_fn: ModelFunction, optimizer: str | None = None
    ) -> None:
        self._step.backward_joint(self._watch(encode), self._watch(loss_fn), optimizer)

    def gather(self, function: ModelFunction) -> Any:
        return self._step.gather(self._watch(function))

    def with_samples(self, samples: Iterable[Any]) -> "_WatchedStep":
        return _WatchedStep(self._step.with_samples(samples), self._watch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)


class _WatchedEvaluation:
    """Watches `eval_loop` from when it gets its one batch until it gathers or returns.

    The whole call cannot be watched, since loading a batch and gathering both seed the generators.
    """

    def __init__(self, trainer: Trainer, draws: set[str]) -> None:
        self._eval_loop = trainer.eval_loop
        self._gather = trainer.gather
        self._draws = draws
        self._states_at_batch: object = None

    def eval_loop(self, model: torch.nn.Module, batches: Iterable[Any]) -> Mapping[str, float]:
        metrics = self._eval_loop(model, _AnnouncedBatches(batches, self._start_watching))
        self._stop_watching()
        return metrics

    def gather(self, outputs: Iterable[Mapping[str, Any]], on_cpu: bool = True) -> dict[str, Any]:
        outputs = list(outputs)  # It is often a generator, which runs the model only now.
        self._stop_watching()
        return self._gather(outputs, on_cpu)

    def _start_watching(self) -> None:
        self._states_at_batch = _generator_states()

    def _stop_watching(self) -> None:
        if self._states_at_batch is None:
            return
        if _generator_states() != self._states_at_batch:
            self._draws.add(EVALUATION)
        self._states_at_batch = None


class _AnnouncedBatches:
    """An evaluation's batches. `announce` is called just before each is handed out."""

    def __init__(self, batches: Any, announce: Callable[[], None]) -> None:
        self._batches = batches
        self._announce = announce

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:
            self._announce()
            yield batch

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


def _load_samples(dataset: Any, indices: list[int]) -> Any:
    if loads_whole_micro_batches(dataset):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def _generator_states() -> object:
    """Python's, NumPy's and torch's, in a form that `==` compares."""
    _, numpy_key, *numpy_position = np.random.get_state()
    return (
        random.getstate(),
        np.asarray(numpy_key).tobytes(),
        numpy_position,
        torch.get_rng_state().numpy().tobytes(),
    )
