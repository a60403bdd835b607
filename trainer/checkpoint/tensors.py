"""Move tensors between a backend's shards and files, one whole tensor at a time."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ..distributed.world import World
from ..model.shards import Shard
from .format import Checkpoint
from .tensor_files import Layout, widest_first

_MOST_BYTES_AHEAD = 2**28
"""For each rank, since they all write at the same time."""
_MOST_BYTES_WAITING = 2**24
"""Beyond this, a rank lets its writer catch up before it hands over another tensor."""


@dataclass
class Entry:
    shape: tuple[int, ...]
    dtype: torch.dtype
    assemble: Callable[[], torch.Tensor]
    """Gives the whole tensor. All ranks must call it together."""


Collection = dict[str, Entry]
"""One tensor for each parameter's name: the weights, say, or Adam's first moments."""


class TensorState(ABC):
    """A part of a checkpoint that has files of tensors, beside its entry in state.json."""

    @abstractmethod
    def tensors(self) -> dict[str, Collection]:
        """By the label that their files' names begin with."""

    def load_tensors(self, checkpoint: Checkpoint) -> None:
        """After `load_state_dict`."""


def entry_of(shard: Shard, piece: torch.Tensor) -> Entry:
    return Entry(shard.shape, piece.dtype, partial(shard.assemble, piece))


def whole_entry(tensor: torch.Tensor) -> Entry:
    """The files know only dense tensors."""
    return Entry(tuple(tensor.shape), tensor.dtype, tensor.detach().to_dense)


def layout_of(collection: Collection) -> Layout:
    return widest_first({name: (entry.shape, entry.dtype) for name, entry in collection.items()})


def assign_files(collections: dict[str, Collection], ranks: int) -> list[dict[str, Layout]]:
    """For each rank, the whole tensors that it writes, by collection. Sizes come out about even."""
    files: list[dict[str, Layout]] = [{} for _ in range(ranks)]
    loads = [0] * ranks
    for label, collection in collections.items():
        for name, (shape, dtype) in layout_of(collection).items():
            writer = loads.index(min(loads))
            loads[writer] += math.prod(shape) * dtype.itemsize
            files[writer].setdefault(label, {})[name] = (shape, dtype)
    return files


def assembled(
    collections: dict[str, Collection], world: World
) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Each whole tensor in the files' order, with its collection and its name."""
    bytes_ahead = 0
    for label, collection in collections.items():
        for name in layout_of(collection):
            tensor = collection[name].assemble()
            yield label, name, tensor
            bytes_ahead += tensor.nbytes
            # A GPU's gathers are only queued. A rank that has nothing to write would queue them
            # all at once, and the last would then wait for longer than NCCL's watchdog allows.
            if bytes_ahead >= _MOST_BYTES_AHEAD * world.size:
                world.wait_for_all()
                bytes_ahead = 0


def own_tensors(
    collections: dict[str, Collection], own_files: dict[str, Layout], world: World
) -> Iterator[tuple[str, torch.Tensor]]:
    """Help to assemble every tensor, and yield those that this rank writes."""
    for label, name, tensor in assembled(collections, world):
        if name in own_files.get(label, ()):
            yield label, tensor


def write_behind(
    tensors: Iterable[tuple[str, torch.Tensor]], write: Callable[[str, torch.Tensor], None]
) -> None:
    """Write in a thread, so that this rank goes on to gather what the other ranks write."""
    pending: deque[tuple[Future[None], int]] = deque()
    with ThreadPoolExecutor(1, "tensor-writer") as writer:
        for label, tensor in tensors:
            while pending and sum(size for _, size in pending) > _MOST_BYTES_WAITING:
                pending.popleft()[0].result()
            pending.append((writer.submit(write, label, tensor.cpu()), tensor.nbytes))
        for written, _ in pending:
            written.result()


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
