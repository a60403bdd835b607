"""Process groups. They last as long as torch's default group, so a sweep's runs share them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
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


def forget_host_groups() -> None:
    _host_group.cache_clear()


@contextmanager
def new_groups_with(timeout: float) -> Iterator[None]:
    """For the groups that an engine makes by itself, which would wait for half an hour."""
    before = process_groups()
    with loopback_if_alone():
        yield
    for group in process_groups() - before:
        set_group_timeout(group, timeout)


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


@cache
def _host_group(channel: str, timeout: float, default_group: object) -> dist.ProcessGroup:
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout), group_desc=channel)
    # Rank 0 may host the store, and must not exit with a refusal while others still connect.
    dist.all_reduce(torch.zeros(1), group=group)
    return group
