"""Leave the calling program's global state as it was."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

# A run may set these for itself, and they would mislead a job that the caller starts later.
_VARIABLES = ("GLOO_SOCKET_IFNAME", "RANK", "LOCAL_RANK", "WORLD_SIZE", "CUBLAS_WORKSPACE_CONFIG")


@contextmanager
def keeping_process_state() -> Iterator[None]:
    """A run seeds the global generators, after which a random search would repeat one trial."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # Reading a GPU's generator would start CUDA, so before that its seed stands in.
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    seed, uses_mkldnn = torch.initial_seed(), torch.backends.mkldnn.enabled
    unset = [name for name in _VARIABLES if name not in os.environ]
    try:
        with _keeping_kernels(), _keeping_tf32(), _keeping_linear():
            yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
        torch.backends.mkldnn.enabled = uses_mkldnn
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if gpus:
            torch.cuda.set_rng_state_all(gpus)
        elif torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


@contextmanager
def _keeping_linear() -> Iterator[None]:
    """ZeRO-3 replaces `F.linear` in the whole process, and never puts it back.

    Its version saves memory in that run, but it rounds differently, so later runs must not get it.
    """
    linear = torch.nn.functional.linear
    try:
        yield
    finally:
        torch.nn.functional.linear = linear


@contextmanager
def _keeping_tf32() -> Iterator[None]:
    before = _tf32_switches()
    try:
        yield
    finally:
        if before and _tf32_switches() != before:
            torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


def _tf32_switches() -> tuple[bool, bool] | None:
    # torch refuses to read these once a program has used `fp32_precision`.
    with suppress(RuntimeError):
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    return None


@contextmanager
def _keeping_kernels() -> Iterator[None]:
    """What --deterministic sets."""
    options: Any = torch.utils.deterministic
    modes = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    threads, benchmarks = torch.get_num_threads(), torch.backends.cudnn.benchmark
    fast_attention = torch.backends.mha.get_fastpath_enabled()
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(modes[0])
        options.fill_uninitialized_memory, torch.backends.cudnn.benchmark = modes[1], benchmarks
        torch.backends.mha.set_fastpath_enabled(fast_attention)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
