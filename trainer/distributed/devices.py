"""The one place that picks a rank's device. Other code asks the device that it is handed."""

import os

import torch

from ..errors import TrainerError

CPU = torch.device("cpu")


def pick_device() -> torch.device:
    """This rank's GPU, which becomes torch's current one, or the CPU where there is none."""
    if not torch.cuda.is_available():
        return CPU
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    if local_rank >= torch.cuda.device_count():
        raise TrainerError(
            f"There are more ranks than this node's {torch.cuda.device_count()} GPUs. Lower "
            "NPROC, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    return device


def device_name(device: torch.device) -> str:
    """The model of a GPU, or the instruction set that torch uses on a CPU."""
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability()
    return torch.get_device_module(device).get_device_name(device)
