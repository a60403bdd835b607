"""The processes of a job: who this one is, and the small messages that they exchange."""

import pickle
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..errors import TrainerError
from . import rendezvous
from .groups import host_group
from .mesh import Mesh

T = TypeVar("T")
Group = dist.ProcessGroup | None

_A_WEEK = 7 * 24 * 3600


@dataclass(frozen=True)
class World:
    """All ranks must make the same calls on it.

    Its messages go over the hosts, in a ring, unless a method's name says otherwise. A ring takes
    a hop for each rank, so whatever is sent in every step must use the devices' own collectives.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    mesh: Mesh = field(default_factory=Mesh)
    timeout: float = 600.0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @cached_property
    def data_rank(self) -> int:
        """Ranks that split one model have the same one, and run the same micro-batches."""
        return self.mesh.index(*self.mesh.batch_axes)

    @cached_property
    def data_size(self) -> int:
        return self.mesh.size(*self.mesh.batch_axes)

    @cached_property
    def repeats_another_rank(self) -> bool:
        """Whether an earlier rank computes the same outputs, so that this one's must not count."""
        return self.mesh.index("context", "tensor") > 0

    @cached_property
    def group(self) -> Group:
        return self.own_group("messages", self.timeout)

    def all_gather(self, value: T, group: Group = None) -> list[T]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=group or self.group)
        return values

    def exchange(self, outgoing: Sequence[T]) -> list[T]:
        """Send each rank its own one of `outgoing`. Returns what each has sent to this rank."""
        messages = [
            b"" if rank == self.rank else pickle.dumps(v) for rank, v in enumerate(outgoing)
        ]
        sent_sizes = torch.tensor([len(message) for message in messages])
        sizes = torch.empty_like(sent_sizes)
        dist.all_to_all_single(sizes, sent_sizes, group=self.group)
        sent = torch.from_numpy(np.frombuffer(bytearray().join(messages), np.uint8))
        received = torch.empty(int(sizes.sum()), dtype=torch.uint8)
        dist.all_to_all_single(received, sent, sizes.tolist(), sent_sizes.tolist(), self.group)
        return [
            outgoing[rank] if rank == self.rank else pickle.loads(part.numpy().data)
            for rank, part in enumerate(received.split(sizes.tolist()))
        ]

    def sum(self, values: Sequence[float]) -> list[float]:
        """The element-wise sum over all ranks."""
        return self._reduce(values, dist.ReduceOp.SUM, self.group)

    def max(self, values: Sequence[float], group: Group = None) -> list[float]:
        """The element-wise maximum over all ranks."""
        return self._reduce(values, dist.ReduceOp.MAX, group or self.group)

    def sum_on_device(self, values: Sequence[float]) -> list[float]:
        """Like `sum`. It waits for the device, so send it when that has nothing else queued."""
        if self.size == 1:
            return list(values)
        return self._reduce_on_device(values, dist.ReduceOp.SUM).tolist()

    def max_on_device(self, values: Sequence[float]) -> torch.Tensor:
        """Like `max`. The message is only queued, and reading the result waits for the device."""
        return self._reduce_on_device(values, dist.ReduceOp.MAX)

    def any_on_device(self, flags: Sequence[bool]) -> list[bool]:
        """Whether each flag is set on any rank. A rank that has set them all does not wait."""
        if self.size == 1:
            return list(flags)
        on_any_rank = self.max_on_device(flags)
        return list(flags) if all(flags) else list(map(bool, on_any_rank.tolist()))

    def all_gather_on_device(self, value: T) -> list[T]:
        return self.all_gather(value, dist.group.WORLD)

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any rank."""
        return bool(self.max([flag])[0])

    def union(self, names: set[str]) -> set[str]:
        return set().union(*self.all_gather(names))

    def describe_difference(self, text: str) -> str | None:
        """Which text each rank has, or None if all have the same."""
        digest = zlib.crc32(text.encode())
        if self.max([digest, -digest]) == [digest, -digest]:
            return None
        first_rank_with: dict[str, int] = {}
        for rank, ranks_text in enumerate(self.all_gather(text)):
            first_rank_with.setdefault(ranks_text, rank)
        return ", ".join(f"{each} on rank {rank}" for each, rank in first_rank_with.items())

    def on_every_rank(self, work: Callable[[], T], channel: str = "slow") -> list[T]:
        """Run `work`, however long it takes, and share its results. A refusal reaches all ranks."""
        group = self.group_without_timeout(channel)
        try:
            result = work()
        except (ValueError, OSError) as error:
            self._gather_without_timeout((None, str(error)), group, channel)
            raise
        outcomes = self._gather_without_timeout((result, None), group, channel)
        for _, failure in outcomes:
            if failure is not None:
                raise TrainerError(failure)
        return [value for value, _ in outcomes]

    def on_main(self, work: Callable[[], T], channel: str = "slow") -> T:
        """Run `work` on rank 0 while the others wait, and share its result."""
        results: list[Any] = self.on_every_rank(work if self.is_main else lambda: None, channel)
        return results[0]

    def wait_for_all(self) -> None:
        """However long that takes."""
        self.on_every_rank(lambda: None)

    def broadcast(self, value: T) -> T:
        """Rank 0's value. For one that is too large to gather from all."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.group_without_timeout("slow"))
        return values[0]

    def group_without_timeout(self, channel: str) -> Group:
        """Each thread needs a channel of its own."""
        return self.own_group(channel, _A_WEEK)

    def own_group(self, channel: str, timeout: float) -> Group:
        """A group for messages that must never be taken for any others."""
        return host_group(channel, timeout) if self.size > 1 else None

    def device_group(self, channel: str) -> Group:
        """Like `own_group`, for tensors on the device."""
        if self.device.type == "cpu" or self.size == 1:
            return self.own_group(channel, self.timeout)
        return dist.new_group(timeout=timedelta(seconds=self.timeout), group_desc=channel)

    def _reduce(
        self, values: Sequence[float], operation: dist.ReduceOp.RedOpType, group: Group
    ) -> list[float]:
        if self.size == 1:
            return list(values)
        results = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(results, operation, group=group)
        return results.tolist()

    def _reduce_on_device(
        self, values: Sequence[float], operation: dist.ReduceOp.RedOpType
    ) -> torch.Tensor:
        results = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            results = results.to(self.device, non_blocking=True)
            dist.all_reduce(results, operation)
        return results

    def _gather_without_timeout(self, value: T, group: Group, channel: str) -> list[T]:
        if self.size == 1:
            return [value]
        with rendezvous.reporting_late_ranks(channel, self.rank, self.size, self.timeout):
            return self.all_gather(value, group)
