"""Count what a rank sends: its collectives, by group, and the bytes through its sockets."""

import os
import socket
import struct
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

HOST_CHANNELS = ("messages", "slow", "save", "gather on demand")
"""The groups that use gloo on any device. All others use NCCL where there are GPUs."""
_BYTES_RECEIVED_AT = 128
"""In Linux's `struct tcp_info`."""


class Collectives(TorchDispatchMode):
    """`counts` has the number on the "host" and on the "device", for this thread."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as plain tensors and collectives.
        if function.namespace == "c10d":
            boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
            channel = dist.ProcessGroup.unbox(boxed).group_desc
            self.counts["host" if channel in HOST_CHANNELS else "device"] += 1
        elif function.namespace == "_c10d_functional" and "all_" in function.name():
            self.counts["device"] += 1
        return function(*args, **kwargs or {})


def sockets() -> list[int]:
    """This process's, as file descriptors."""
    found = []
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if os.readlink(path).startswith("socket:"):
                found.append(int(path.name))
    return found


def bytes_received() -> int:
    total = 0
    for descriptor in sockets():
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            total += struct.unpack_from("Q", info, _BYTES_RECEIVED_AT)[0]
    return total
