"""The processes of a job: who this one is, and the small messages that they exchange."""

import atexit
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import TrainerError
from . import rendezvous
from .signals import end_with_launcher

T = TypeVar("T")
_SECONDS_TO_LEAVE, _SECONDS_TO_REPORT = 5.0, 60.0

_attempt: dist.Store | None = None
"""Under torchrun, the store of this start of the ranks."""
_any_node_restarted = False


@dataclass(frozen=True)
class World:
    """Ranks that split one model share a `data_rank`, and see the same micro-batches."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    data_rank: int = 0
    data_size: int = 1
    group: Any = None
    """A gloo group for host-side messages, so that they never wait for a GPU."""
    tensor_rank: int = 0
    """This rank's place among those that split each layer."""
    timeout: float = 600.0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T, group: Any = None) -> list[T]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=group or self.group)
        return values

    def sum(self, values: Sequence[float]) -> list[float]:
        """The element-wise sum over all ranks."""
        return self._reduce(values, dist.ReduceOp.SUM, self.group)

    def max(self, values: Sequence[float], group: Any = None) -> list[float]:
        """The element-wise maximum over all ranks. Of flags, that is whether any rank set each."""
        return self._reduce(values, dist.ReduceOp.MAX, group or self.group)

    def if_different(self, text: str) -> str | None:
        """What each rank has in this one's place, unless all have the same."""
        digest = zlib.crc32(text.encode())
        if self.max([digest, -digest]) == [digest, -digest]:
            return None
        ranks = {each: rank for rank, each in reversed(list(enumerate(self.all_gather(text))))}
        return ", ".join(
            f"{each} on rank {ranks[each]}" for each in sorted(ranks, key=ranks.__getitem__)
        )

    def _reduce(self, values: Sequence[float], operation: Any, group: Any) -> list[float]:
        if self.size == 1:
            return list(values)
        results = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(results, operation, group=group)
        return results.tolist()

    def on_every_rank(self, work: Callable[[], T], channel: str = "slow") -> list[T]:
        """Run `work`, however long it takes, and share its results. A refusal reaches all ranks."""
        group = self.patient_group(channel)
        try:
            result = work()
        except (ValueError, OSError) as error:
            self._gather_patiently((None, str(error)), group, channel)
            raise
        outcomes = self._gather_patiently((result, None), group, channel)
        for _, failure in outcomes:
            if failure is not None:
                raise TrainerError(failure)
        return [value for value, _ in outcomes]

    def _gather_patiently(self, value: T, group: Any, channel: str) -> list[T]:
        if self.size == 1:
            return [value]
        with rendezvous.reporting_late_ranks(channel, self.rank, self.size, self.timeout):
            return self.all_gather(value, group)

    def on_main(self, work: Callable[[], T], channel: str = "slow") -> T:
        """Run `work` on rank 0 while the others wait, and share its result."""
        results: list[Any] = self.on_every_rank(work if self.is_main else lambda: None, channel)
        return results[0]

    def broadcast(self, value: T) -> T:
        """Rank 0's value. For one that is too large to gather from all."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.patient_group("slow"))
        return values[0]

    def patient_group(self, channel: str) -> Any:
        """A group without a practical time limit. Each thread needs a channel of its own."""
        return self.own_group(channel, 7 * 24 * 3600)

    def own_group(self, channel: str, timeout: float) -> Any:
        """A group for messages that must never be taken for any others."""
        return _gloo_group(channel, timeout) if self.size > 1 else None

    def device_group(self, channel: str) -> Any:
        """Likewise, for tensors on the device."""
        if self.device.type == "cpu" or self.size == 1:
            return self.own_group(channel, self.timeout)
        return dist.new_group(timeout=timedelta(seconds=self.timeout), group_desc=channel)


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_restart() -> bool:
    """Whether a launcher or scheduler, not the user, started this command again."""
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    return _any_node_restarted or any(os.environ.get(name, "0") != "0" for name in counts)


def join(timeout: float, failure: str | None = None) -> World:
    """Meet the other ranks. Started without a launcher, this is a world of one.

    If one arrives with a `failure`, all raise it.
    """
    end_with_launcher()
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        if local_rank >= torch.cuda.device_count():
            raise TrainerError(
                f"There are more ranks than this node's {torch.cuda.device_count()} GPUs. Lower "
                "NPROC, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    if is_first := not dist.is_initialized():
        _start_process_group(device, timedelta(seconds=timeout))
    rank, size = dist.get_rank(), dist.get_world_size()
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", size)))
    group = _gloo_group("messages", timeout) if size > 1 else None
    world = World(device, rank, size, local_rank, local_size, rank, size, group, timeout=timeout)
    for failed, message in enumerate(world.all_gather(failure) if is_first else ()):
        if message:
            raise TrainerError(f"On rank {failed}: {message}")
    return world


@contextmanager
def failing_together(kind: type[Exception]) -> Iterator[None]:
    """Before `join`: the other ranks would wait in vain for one that such an error has struck."""
    try:
        yield
    except kind as error:
        if launched_ranks() > 1 and not dist.is_initialized():
            with suppress(TrainerError, RuntimeError):
                join(_SECONDS_TO_REPORT, str(error))
        raise


def set_timeout(groups: Iterable[Any], seconds: float) -> None:
    """For the groups that an engine makes by itself, which would wait for half an hour."""
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)


@contextmanager
def loopback_if_alone() -> Iterator[None]:
    """A world of one opens no port to the network for the groups that are made in here."""
    name = "GLOO_SOCKET_IFNAME"
    if launched_ranks() > 1 or name in os.environ:
        yield
        return
    os.environ[name] = "lo" if sys.platform == "linux" else "lo0"
    try:
        yield
    finally:
        del os.environ[name]


def announce_failure() -> None:
    """End the job's other ranks too, also one that is hung."""
    if _attempt is not None:
        rendezvous.announce_failure(_attempt)


def leave() -> None:
    if dist.is_initialized():
        _gloo_group.cache_clear()
        dist.destroy_process_group()


def leave_in_time() -> None:
    """After a failure, when the other ranks may never answer."""
    leaving = threading.Thread(target=leave, daemon=True)
    with suppress(RuntimeError):  # the first releases of Python 3.12 start no thread at exit
        leaving.start()
        leaving.join(_SECONDS_TO_LEAVE)


def _start_process_group(device: torch.device, timeout: timedelta) -> None:
    global _attempt, _any_node_restarted
    store: dist.Store = dist.HashStore()
    rank, size = 0, 1
    if launched_ranks() > 1:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            store, _any_node_restarted = rendezvous.join_attempt(
                store, rank, size, is_restart(), timeout.total_seconds()
            )
            _attempt = store
            rendezvous.exit_when_another_rank_fails(store)
    backend = dist.get_default_backend_for_device(device)
    with loopback_if_alone():
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(leave_in_time)  # for a program that calls `fit` itself


@cache
def _gloo_group(channel: str, timeout: float) -> Any:
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout), group_desc=channel)
    # Rank 0 may host the store, and must not exit with a refusal while others still connect.
    dist.all_reduce(torch.zeros(1), group=group)
    return group
