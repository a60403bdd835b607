"""What --deterministic needs beside its reducer: the right kernels, and the same conditions."""

import os
from typing import Any

import torch

from ..config import TrainConfig
from ..distributed.devices import device_name
from ..engines.ordered import cannot_be_deterministic
from ..messages import notice, warn

_REFUSED = {
    "half_weights": "the backends hold gradients in different types. --precision alone works",
    "offload": "the update would run on another device",
    "tensor_parallel": "a split layer adds up its products in another order",
    "context_parallel": "each rank adds up the gradients of its own part of a sequence",
    "pipeline_parallel": "DeepSpeed adds up a pipeline's gradients by itself",
    "shard_size": "FSDP adds up the groups' gradients by itself",
    "sync_batch_norm": "its statistics depend on the number of ranks",
    "log_layer_norms": "those norms depend on the sharding",
}
_SETTINGS_THAT_CHANGE_BITS = (
    "micro_batch_size",
    "micro_batch_tokens",
    "eval_batch_size",
    "precision",
    "compile",
)


def use_deterministic_kernels(config: TrainConfig) -> None:
    for name, reason in _REFUSED.items():
        if getattr(config, name) and getattr(config, name) != getattr(TrainConfig, name):
            raise cannot_be_deterministic(f"--{name}", reason)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_deterministic_debug_mode("error")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    # Under FSDP, torch would not take the fast path, so no backend may.
    torch.backends.mha.set_fastpath_enabled(False)


class Conditions:
    """A checkpoint's record of what else the bits depend on. The save adds its weights' hash."""

    def __init__(self, config: TrainConfig, device: torch.device, block_count: int) -> None:
        self.config, self.device, self.block_count = config, device, block_count

    def state_dict(self) -> dict[str, Any]:
        return self._now()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["threads"] != torch.get_num_threads():
            notice(f"using {state['threads']} threads on each rank, as this run has so far.")
            torch.set_num_threads(state["threads"])
        for name, now in self._now().items():
            if state.get(name, now) != now:
                warn(
                    f"{name} was {state[name]} and is now {now}, so the bits may differ from those "
                    "of an unbroken run."
                )

    def _now(self) -> dict[str, Any]:
        return {
            "threads": torch.get_num_threads(),
            "the device": device_name(self.device),
            "torch": str(torch.__version__),
            "the number of blocks": self.block_count,
            **{f"--{name}": getattr(self.config, name) for name in _SETTINGS_THAT_CHANGE_BITS},
        }
