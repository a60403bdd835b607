"""Make the host's allocator give back what FSDP and ZeRO free."""

import ctypes
import os
import platform

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's numbers for these settings


def release_large_tensors(device: torch.device) -> None:
    """Give each tensor of 2 MB or more pages of its own, which go back as it is freed.

    Left alone, glibc keeps gathered blocks of up to 32 MB in its heap. The holes that they leave
    there add up to several times the model's size, which undoes the sharding.
    """
    is_chosen = "MALLOC_MMAP_THRESHOLD_" in os.environ
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc" and not is_chosen:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 2**21)
        # From now on glibc no longer adapts this one either, and its default would thrash.
        mallopt(_TRIM_THRESHOLD, 2**26)
