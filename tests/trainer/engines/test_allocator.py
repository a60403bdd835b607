"""A sharded backend makes glibc map large tensors apart. The benchmarks weigh what that saves."""

import ctypes
import platform

import pytest
import torch

from harness import on_ranks
from toy import call


class HeapInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_int * 3), ("mapped", ctypes.c_int), ("after", ctypes.c_int * 6)]


def maps_a_large_tensor_after_training(backend):
    call("fit", backend, output_dir="run")
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = HeapInfo
    torch.empty(30 * 2**20, dtype=torch.uint8)  # once it is freed, glibc would raise its threshold
    before = mallinfo().mapped
    held = [torch.empty(20 * 2**20, dtype=torch.uint8) for _ in range(20)]
    return mallinfo().mapped - before > len(held) // 2  # the first may fill holes in the heap


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_only_sharded_backends_change_the_allocator(backend):
    outcome = on_ranks(1, maps_a_large_tensor_after_training, backend).ok()
    assert outcome.results == [backend != "ddp"]
