"""Start XLA, and make it look to torch like any other kind of device."""

import importlib.util
import logging
import os
import resource
from functools import cache
from types import ModuleType

import torch

from ...errors import TrainerError


@cache
def start_xla() -> torch.device:
    """One device that stands for all of this machine's."""
    if not importlib.util.find_spec("torch_xla"):
        raise TrainerError(
            "The xla backend needs torch_xla, which works only with torch 2.9. In an environment "
            "of its own, run: pip install '.[xla]'. Then name its interpreter in PYTHON."
        )
    # Otherwise, each compilation warns of a change inside XLA that users can do nothing about.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # If XLA reuses a weight's memory, a write through `weight.data` leaves the weight without any.
    os.environ.setdefault("XLA_ENABLE_PARAM_ALIASING", "0")
    import torch_xla
    import torch_xla.backends
    import torch_xla.runtime

    torch_xla.runtime.use_spmd()
    # A TPU would otherwise multiply fp32 matrices in bf16. The warning is about setting it twice.
    logging.getLogger("torch_xla.backends").setLevel(logging.ERROR)
    torch_xla.backends.set_mat_mul_precision("highest")
    vars(torch).setdefault("xla", _device_module())
    return torch_xla.device()


def _device_module() -> ModuleType:
    """What the library asks of `torch.get_device_module`. torch_xla registers no such module."""
    import torch_xla.core.xla_model as xla_model
    import torch_xla.runtime

    module = ModuleType("torch.xla")
    vars(module).update(
        manual_seed=xla_model.set_rng_state,
        get_device_name=lambda device: f"XLA {torch_xla.runtime.device_type()}",
        max_memory_allocated=_peak_host_bytes,
    )
    return module


def _peak_host_bytes() -> int:
    """Under SPMD, torch_xla does not report the memory of its devices."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
