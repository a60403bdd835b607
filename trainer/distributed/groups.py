"""Process groups. They last as long as torch's default group, so a sweep's runs share them."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from ..torch_internals import process_groups, set_group_timeout


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def host_group(channel: str, timeout: float) -> dist.ProcessGroup:
    """A gloo group of all ranks. They must all ask for a new one at the same time."""
    return _host_group(channel, timeout, dist.group.WORLD)


def forget_groups() -> None:
    _host_group.cache_clear()
    own_subgroup.cache_clear()


@contextmanager
def new_groups_with(timeout: float) -> Iterator[None]:
    """For the groups that an engine makes by itself, which would wait for half an hour."""
    before = process_groups()
    with loopback_if_alone():
        yield
    for group in process_groups() - before:
        set_group_timeout(group, timeout)


def loopback_if_alone() -> AbstractContextManager:
    """A world of one opens no port to the network for the groups that are made in here."""
    if launched_ranks() > 1:
        return nullcontext()
    return _unless_set("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


def allow_many_sockets() -> None:
    """The job's store and an all-to-all need a socket for each rank. The usual limit is 1,024."""
    _, most_allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a limit that it then does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_allowed, most_allowed))


@cache
def own_subgroup(lanes: tuple[tuple[int, ...], ...], default_group: object) -> dist.ProcessGroup:
    """The devices' group for the one of `lanes` that has this rank. All ranks must ask together."""
    return dist.new_subgroups_by_enumeration([list(ranks) for ranks in lanes])[0]


@cache
def _host_group(channel: str, timeout: float, default_group: object) -> dist.ProcessGroup:
    # Otherwise gloo connects each rank to every other, though a ring needs only its neighbours.
    with _unless_set("TORCH_GLOO_LAZY_INIT", "1"):
        limit = timedelta(seconds=timeout)
        group = dist.new_group(backend="gloo", timeout=limit, group_desc=channel)
    # Rank 0 may host the store, and must not exit with a refusal while others still connect.
    dist.all_reduce(torch.zeros(1), group=group)
    return group


@contextmanager
def _unless_set(variable: str, value: str) -> Iterator[None]:
    if variable in os.environ:
        yield
        return
    os.environ[variable] = value
    try:
        yield
    finally:
        del os.environ[variable]
