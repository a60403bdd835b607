"""How a rank joins the job, and how it leaves, also after a failure."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from ..errors import TrainerError
from ..torch_internals import default_store
from . import rendezvous
from .devices import pick_device
from .groups import allow_many_sockets, forget_groups, launched_ranks, loopback_if_alone
from .mesh import Mesh
from .signals import end_with_launcher
from .world import World

_SECONDS_TO_LEAVE = 5.0
_SECONDS_TO_REPORT = 60.0
_RESTARTED = "a node has restarted"
"""A key in the job's store."""


def join(timeout: float, failure: str | None = None) -> World:
    """Meet the other ranks. Started without a launcher, this is a world of one.

    If one arrives with a `failure`, all raise it.
    """
    end_with_launcher()
    device = pick_device()
    is_first_join = not dist.is_initialized()
    if is_first_join:
        _start_process_group(device, timedelta(seconds=timeout))
    rank, size = dist.get_rank(), dist.get_world_size()
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", size)))
    world = World(device, rank, size, local_rank, local_size, Mesh(rank, {"shard": size}), timeout)
    if is_first_join:
        for failed_rank, message in enumerate(world.all_gather(failure)):
            if message:
                raise TrainerError(f"On rank {failed_rank}: {message}")
    return world


def is_restart() -> bool:
    """Whether a launcher or scheduler, not the user, started this command again."""
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    if any(os.environ.get(name, "0") != "0" for name in counts):
        return True
    return _has_joined_under_torchrun() and default_store().check([_RESTARTED])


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


def announce_failure() -> None:
    """End the job's other ranks too, also one that is hung."""
    if _has_joined_under_torchrun():
        rendezvous.announce_failure(default_store())


def leave() -> None:
    if dist.is_initialized():
        forget_groups()
        dist.destroy_process_group()


def leave_in_time() -> None:
    """After a failure, when the other ranks may never answer."""
    leaving = threading.Thread(target=leave, daemon=True)
    with suppress(RuntimeError):  # The first releases of Python 3.12 start no thread at exit.
        leaving.start()
        leaving.join(_SECONDS_TO_LEAVE)


def _uses_torchruns_store() -> bool:
    return launched_ranks() > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _has_joined_under_torchrun() -> bool:
    return dist.is_initialized() and _uses_torchruns_store()


def _start_process_group(device: torch.device, timeout: timedelta) -> None:
    store: dist.Store = dist.HashStore()
    rank, size = 0, 1
    any_node_restarted = False
    if launched_ranks() > 1:
        allow_many_sockets()
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    if _uses_torchruns_store():
        store, any_node_restarted = rendezvous.join_attempt(
            store, rank, size, is_restart(), timeout.total_seconds()
        )

    backend = dist.get_default_backend_for_device(device)
    with loopback_if_alone():
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(leave_in_time)  # A program that calls `fit` itself never calls `leave`.

    if any_node_restarted:
        default_store().set(_RESTARTED, "")
    if _uses_torchruns_store():
        rendezvous.exit_when_another_rank_fails(default_store())
