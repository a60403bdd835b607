"""Random numbers that depend on the place in the run, never on the rank or on what ran before."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*place: int | str) -> int:
    """A 32-bit seed for a place such as (seed, "step", 7, 0)."""
    return int.from_bytes(hashlib.blake2s(repr(place).encode(), digest_size=4).digest(), "little")


def seed_generators(*place: int | str, device: torch.device | None = None) -> None:
    """Seed Python's, NumPy's and torch's global generators."""
    seed = derive_seed(*place)
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed visits every kind of device, and takes a hundred times as long.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
