"""How much more memory this rank may take, and how much more it has taken at most."""

import resource
from contextlib import suppress
from pathlib import Path

import torch

from ..distributed.world import World
from ..errors import TrainerError

_FOR_LATER_THREADS = 3 * 72 * 2**20
"""Each maps a stack and a heap of its own, as those for saving and logging will."""


class DeviceMemory:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        torch.cuda.empty_cache()
        self._before = torch.cuda.memory_allocated(device)
        free, total = torch.cuda.mem_get_info(device)
        allowed = torch.cuda.get_per_process_memory_fraction(device) * total
        self.room = min(free, allowed - torch.cuda.memory_reserved(device))

    def reset_peak(self) -> None:
        torch.cuda.empty_cache()  # a larger size could not use the smaller one's blocks
        torch.cuda.reset_peak_memory_stats(self.device)

    def peak(self) -> float:
        return torch.cuda.max_memory_allocated(self.device) - self._before


class HostMemory:
    """Under the tightest of the machine's, the container's and the process's own limits."""

    def __init__(self, ranks_here: int) -> None:
        if not Path("/proc/self/status").exists():
            raise TrainerError("On a CPU, --micro_batch_size auto needs Linux. Give a number.")
        self._before = before = _sizes("/proc/self/status")
        rooms = [_sizes("/proc/meminfo")["MemAvailable"] / ranks_here]
        rooms += [limit / ranks_here - before["VmRSS"] for limit in _container_limits()]
        address_space = {resource.RLIMIT_AS: before["VmSize"] + _FOR_LATER_THREADS}
        for kind, used in (address_space | {resource.RLIMIT_DATA: before["VmData"]}).items():
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                rooms.append(limit - used)
        self.room = min(rooms)

    def reset_peak(self) -> None:
        with suppress(OSError):  # an earlier peak then stands, which errs on the safe side
            Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> float:
        now, before = _sizes("/proc/self/status"), self._before
        mapped = now["VmPeak" if now["VmPeak"] > before["VmPeak"] else "VmSize"]
        return max(now["VmHWM"] - before["VmRSS"], mapped - before["VmSize"])


def memory_of(world: World) -> DeviceMemory | HostMemory:
    is_host = world.device.type == "cpu"
    return HostMemory(world.local_size) if is_host else DeviceMemory(world.device)


def _sizes(path: str) -> dict[str, int]:
    lines = (line.split() for line in Path(path).read_text().splitlines() if line.endswith(" kB"))
    return {name.rstrip(":"): int(number) * 1024 for name, number, _ in lines}


def _container_limits() -> list[int]:
    """Of this process's control group and those above it, as Docker and SLURM set them."""
    versions = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
    files = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller in versions:
            folder, name = versions[controller]
            own = Path(group.lstrip("/"))
            files += [Path("/sys/fs/cgroup", folder, each, name) for each in (own, *own.parents)]
    texts = [file.read_text().strip() for file in files if file.exists()]
    return [int(text) for text in texts if text.isdigit()]
