"""Each stored tensor is read by one rank, which sends it to the others."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..distributed.devices import CPU
from ..distributed.world import World
from .tensor_files import StoredTensor

_BYTES_IN_A_ROUND = 2**24
"""A rank reads about this much, or one larger tensor, before the ranks exchange what they have."""


class Placed(NamedTuple):
    stored: StoredTensor
    file_name: str
    reader: int
    """The rank that reads it."""


class SharedReader(ABC):
    """All ranks must read the same tensors together."""

    def __init__(self) -> None:
        self._index: dict[str, dict[str, Placed]] = {}
        self._world = World(CPU)

    @abstractmethod
    def _read_here(self, placed: Placed) -> torch.Tensor: ...

    def collections(self) -> list[str]:
        return list(self._index)

    def shapes(self, collection: str) -> dict[str, tuple[int, ...]]:
        return {name: each.stored.shape for name, each in self._index.get(collection, {}).items()}

    def dtype(self, collection: str, name: str) -> torch.dtype:
        return self._index[collection][name].stored.dtype

    def read(self, collection: str, name: str) -> torch.Tensor:
        return dict(self.read_all(collection, [name]))[name]

    def read_all(
        self, collection: str, names: Iterable[str] | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """In rounds, in each of which all ranks read at the same time."""
        index = self._index.get(collection, {})
        wanted = index if names is None else {name: index[name] for name in names}
        for round_names in _rounds(wanted):
            own = self._read_own({name: index[name] for name in round_names})
            for name in round_names:
                yield name, self._from_its_reader(own.pop(name, None), index[name])

    def _read_own(self, wanted: dict[str, Placed]) -> dict[str, torch.Tensor]:
        own = {}

        def read() -> None:
            for name, placed in wanted.items():
                if placed.reader == self._world.rank:
                    own[name] = self._read_here(placed)

        # A slow disk trips no timeout here, and one rank's failure reaches them all.
        self._world.on_every_rank(read)
        return own

    def _from_its_reader(self, tensor: torch.Tensor | None, placed: Placed) -> torch.Tensor:
        world, stored = self._world, placed.stored
        if tensor is None:
            tensor = torch.empty(stored.shape, dtype=stored.dtype, device=world.device)
        if world.size > 1 and tensor.numel():
            tensor = tensor.to(world.device)
            # As bytes, since the process groups do not know every type.
            dist.broadcast(tensor.view(-1).view(torch.uint8), src=placed.reader)
        return tensor.cpu()


def _rounds(wanted: dict[str, Placed]) -> Iterator[list[str]]:
    portions: dict[int, list[list[str]]] = defaultdict(list)
    room: dict[int, int] = defaultdict(int)
    for name, (stored, _, reader) in wanted.items():
        if not portions[reader] or stored.size > room[reader]:
            portions[reader].append([])
            room[reader] = _BYTES_IN_A_ROUND
        portions[reader][-1].append(name)
        room[reader] -= stored.size
    for one_of_each in zip_longest(*portions.values(), fillvalue=[]):
        yield [name for portion in one_of_each for name in portion]
