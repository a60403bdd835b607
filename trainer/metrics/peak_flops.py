"""The makers' figures for dense half-precision arithmetic, without sparsity."""

import re

import torch

from ..distributed.devices import device_name

_TERAFLOPS = {  # the first that matches counts
    "GB200": 2500,
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "G?H[12]00|H800": 989,
    "A100|A800": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A10": 125,
    "V100": 125,
    "T4": 65,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
}


def peak_flops_of(device: torch.device) -> float | None:
    name = device_name(device)
    known = (peak for pattern, peak in _TERAFLOPS.items() if re.search(rf"\b({pattern})\b", name))
    return next((peak * 1e12 for peak in known), None)
