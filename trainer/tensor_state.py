"""Move tensors between a backend's shards and files, one whole tensor at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from .checkpoint_format import Checkpoint
from .shards import Shard
from .tensor_files import Layout, widest_first
from .world import World

_COUNTERS = ("step", "mu_product", "eta", "mu")  # torch's per-parameter scalars


@dataclass
class Entry:
    shape: tuple[int, ...]
    dtype: torch.dtype
    assemble: Callable[[], torch.Tensor]
    """Gives the whole tensor. All ranks must call it together."""


Collection = dict[str, Entry]
"""One tensor for each parameter's name: the weights, say, or Adam's first moments."""


def entry_of(shard: Shard, piece: torch.Tensor) -> Entry:
    return Entry(shard.shape, shard.dtype, partial(shard.assemble, piece))


def whole_entry(tensor: torch.Tensor) -> Entry:
    return Entry(tuple(tensor.shape), tensor.dtype, tensor.detach)


def layout_of(collection: Collection) -> Layout:
    return widest_first({name: (entry.shape, entry.dtype) for name, entry in collection.items()})


def read_optimizer(
    optimizer: torch.optim.Optimizer, shards: dict[str, Shard], world: World
) -> tuple[dict[str, Collection], dict[str, dict[str, Any]]]:
    """The optimizer's tensors by kind and name, and its scalars by name and kind."""
    states: dict[str, dict[str, Any]] = {
        name: optimizer.state.get(shard.master, {}) if shard.master is not None else {}
        for name, shard in shards.items()
    }
    own_scalars: dict[str, dict[str, Any]] = {name: {} for name in shards}
    own_kinds: dict[str, list[str]] = {name: [] for name in shards}
    for name, state in states.items():
        for kind, value in state.items():
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and (value.ndim > 0 or (not shards[name].shape and kind not in _COUNTERS)):
                own_kinds[name].append(kind)
            else:
                own_scalars[name][kind] = value.cpu().clone() if is_tensor else value

    # A pipeline stage knows nothing of the other stages' state.
    scalars: dict[str, dict[str, Any]] = {}
    collections: dict[str, Collection] = {}
    reports = world.all_gather((own_scalars, own_kinds))
    for name, shard in shards.items():
        if found := next(filter(None, (report[0][name] for report in reports)), None):
            scalars[name] = found
        for kind in next(filter(None, (report[1][name] for report in reports)), ()):
            value = states[name].get(kind)
            if value is None:
                entry = entry_of(shard, shard.weight())
            elif type(shard) is Shard:  # its state may have any shape, as Adafactor's does
                entry = whole_entry(value)
            else:
                entry = entry_of(shard, shard.piece(value))
            collections.setdefault(f"optimizer.{kind}", {})[name] = entry
    return collections, scalars


def write_optimizer(
    optimizer: torch.optim.Optimizer, shards: dict[str, Shard], checkpoint: Checkpoint
) -> None:
    trained = {name: shard for name, shard in shards.items() if shard.is_trained_here}
    counts_on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    for name, shard in trained.items():
        assert shard.master is not None
        device = shard.master.device if counts_on_device else "cpu"
        for kind, value in checkpoint.state["optimizer"]["scalars"].get(name, {}).items():
            is_tensor = isinstance(value, torch.Tensor)
            optimizer.state[shard.master][kind] = (
                value.to(device, copy=True) if is_tensor else value
            )
    for collection in checkpoint.collections():
        group, _, kind = collection.partition(".")
        for name in checkpoint.shapes(collection) if group == "optimizer" else ():
            if name not in trained:
                continue
            shard = trained[name]
            assert shard.master is not None
            whole, state = checkpoint.read(collection, name), optimizer.state[shard.master]
            if type(shard) is Shard:
                state[kind] = whole.to(shard.master.device, copy=True)
                continue
            if kind not in state:
                state[kind] = torch.zeros_like(shard.master)
            shard.piece(state[kind]).copy_(shard.select(whole))


def deal_files(collections: dict[str, Collection], ranks: int) -> list[dict[str, Layout]]:
    """For each rank, the whole tensors that it writes, by collection. Sizes come out about even."""
    files: list[dict[str, Layout]] = [{} for _ in range(ranks)]
    loads = [0] * ranks
    for label, collection in collections.items():
        for name, (shape, dtype) in layout_of(collection).items():
            writer = loads.index(min(loads))
            loads[writer] += math.prod(shape) * dtype.itemsize
            files[writer].setdefault(label, {})[name] = (shape, dtype)
    return files


def own_tensors(
    collections: dict[str, Collection], own_files: dict[str, Layout]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Help to assemble every tensor, and yield those that this rank writes."""
    for label, collection in collections.items():
        for name in layout_of(collection):
            tensor = collection[name].assemble()
            if name in own_files.get(label, ()):
                yield label, tensor


class HostCopies:
    """Memory for a background save, kept for the next: most of a copy's time is in new pages."""

    def __init__(self) -> None:
        self._memory: dict[int, torch.Tensor] = {}

    def take(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
        """Copies, which are good until the next call."""
        return [(label, self._copy(slot, tensor)) for slot, (label, tensor) in enumerate(tensors)]

    def release(self) -> None:
        self._memory.clear()

    def _copy(self, slot: int, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return tensor
        if len(self._memory.get(slot, ())) != tensor.nbytes:
            # NumPy asks the kernel for huge pages, which fill several times as fast as torch's.
            self._memory[slot] = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
        return self._memory[slot].view(tensor.dtype).view(tensor.shape).copy_(tensor)
