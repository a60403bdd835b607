"""An audit calls a user's code more often than a plain loop would. These undo what that changes."""

import copy
import gc
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ..run.process_state import keeping_process_state

_DEPTH = 5
"""How many attributes away a generator is looked for, as in `dataset.transform.steps[0].random`."""
_LONGEST_CONTAINER = 32
"""A longer one holds data, and would take long to search."""
_CONTAINERS = (list, dict, set, deque)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_LIBRARY = f"{__name__.partition('.')[0]}."


@contextmanager
def keeping_attributes(owners: Iterable[object]) -> Iterator[None]:
    """Afterwards, these objects' attributes are what they were: a counter, say, or an open file."""
    before = [(vars(owner), dict(vars(owner))) for owner in owners if hasattr(owner, "__dict__")]
    try:
        yield
    finally:
        for attributes, earlier in before:
            for name in attributes.keys() - earlier.keys():
                del attributes[name]
            attributes.update(earlier)


@contextmanager
def keeping_generators(owners: Iterable[object]) -> Iterator[None]:
    """Afterwards, the random generators that these objects hold are where they were."""
    rewinds = [rewind for held in _held_by(owners) if (rewind := _rewind_of(held))]
    try:
        yield
    finally:
        for rewind in rewinds:
            rewind()


@contextmanager
def reading_without_trace(dataset: object) -> Iterator[None]:
    owners = with_inner_datasets(dataset)
    with keeping_process_state(), keeping_generators(owners), keeping_attributes(owners):
        yield


def rewinder_of(stream: object) -> Callable[[], None]:
    """A function that takes a stream back to where it stands now, as far as that can be seen."""
    owners = with_inner_datasets(stream)
    attributes = [
        (vars(owner), dict(vars(owner))) for owner in owners if hasattr(owner, "__dict__")
    ]
    held = (value for _, values in attributes for value in values.values())
    containers: list[tuple[Any, Any]] = [
        (each, copy.copy(each)) for each in held if isinstance(each, _CONTAINERS)
    ]
    generators = [rewind for each in _held_by(owners) if (rewind := _rewind_of(each))]

    def rewind_all() -> None:
        for container, content in [*attributes, *containers]:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(content)
        for rewind in generators:
            rewind()

    return rewind_all


def with_inner_datasets(dataset: object) -> list[object]:
    """A `Subset`, for one, passes each read on to another dataset."""
    return [dataset, *(held for held in _held_by([dataset]) if isinstance(held, Dataset))]


def _rewind_of(value: object) -> Callable[[], object] | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if isinstance(value, torch.Generator | np.random.RandomState):
        state: Any = value.get_state()
        return partial(value.set_state, state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return partial(setattr, bits, "state", copy.deepcopy(bits.state))
    return None


def _held_by(owners: Iterable[object]) -> list[object]:
    found = {id(owner): owner for owner in owners}
    newest = list(found.values())
    for _ in range(_DEPTH):
        parts = {id(part): part for owner in newest for part in _parts_of(owner)}
        newest = [part for key, part in parts.items() if key not in found]
        found |= parts
    return list(found.values())


def _parts_of(owner: Any) -> Iterable[object]:
    if isinstance(owner, torch.Tensor | str | int | float | type | ModuleType | None):
        return ()
    if isinstance(owner, dict | list | tuple):
        items = owner.values() if isinstance(owner, dict) else owner
        return items if len(owner) <= _LONGEST_CONTAINER else ()
    if isinstance(owner, MethodType):
        return [owner.__self__, owner.__func__]
    if isinstance(owner, partial):
        return [owner.func, *owner.args, *owner.keywords.values()]
    if isinstance(owner, FunctionType):
        named = [owner.__globals__.get(name) for name in owner.__code__.co_names]
        return [*named, *gc.get_referents(*owner.__closure__ or ())]
    if type(owner).__module__.startswith(_LIBRARY):
        return ()
    attributes = getattr(owner, "__dict__", {})
    return [value for name, value in attributes.items() if name not in _OF_EVERY_MODULE]
