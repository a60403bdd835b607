"""What a run of `--mode check` leaves behind, and the callback that writes it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ..callbacks import Callback
from ..checkpoint.fingerprints import fingerprint_dataset
from ..model.sync_batch_norm import batch_norms_of

_KEPT_ELEMENTS = 2**13


@dataclass
class Record:
    tensors: dict[tuple[int, str, str], torch.Tensor] = field(default_factory=dict)
    """By step, name and kind, in the order of events. Step 0 has the initial weights."""
    metrics: dict[str, float] = field(default_factory=dict)
    batches: set[str] = field(default_factory=set)
    """The hash of each micro-batch."""
    draws: set[str] = field(default_factory=set)
    """The parts of the program that drew random numbers. Only the plain loop notes them."""
    batch_norms: list[str] = field(default_factory=list)
    refusal: str = ""
    crash: str = ""

    @classmethod
    def load(cls, scratch: Path, name: str) -> Self:
        path = scratch / f"{name}.safetensors"
        if not path.exists():
            return cls()
        with safe_open(path, "pt") as file:
            fields = json.loads(file.metadata()["record"])
            tensors = {tuple(key): file.get_tensor(str(key)) for key in fields["tensors"]}
        sets = {key: set(fields[key]) for key in ("batches", "draws")}
        return cls(**fields | sets | {"tensors": tensors})

    def save(self, scratch: Path, name: str) -> None:
        fields = json.dumps(vars(self) | {"tensors": list(self.tensors)}, default=list)
        tensors = {str(list(key)): tensor.clone() for key, tensor in self.tensors.items()}
        save_file(tensors, scratch / f"{name}.safetensors", {"record": fields})


class Recorder(Callback):
    """Keeps an even spread of each gradient, weight and buffer. It runs after the user's."""

    def __init__(self, record: Record) -> None:
        self.record, self._updates = record, 0

    def on_start(self, trainer: Any) -> None:
        self.record.batch_norms = list(batch_norms_of(trainer.model))
        collate = trainer.train_fetcher.collate

        def collate_and_hash(samples: Any) -> Any:
            batch = collate(samples)
            self.record.batches.add(fingerprint_dataset(batch, None)["sha256"])
            return batch

        trainer.train_fetcher.collate = collate_and_hash
        if trainer.step == 0:
            self.on_step_end(trainer, False)

    def before_update(self, trainer: Any) -> None:
        self._updates += 1
        kind = "gradient" if self._updates == 1 else f"gradient {self._updates}"
        for name, parameter in trainer.model.named_parameters():
            if parameter.requires_grad and (gradient := parameter.grad) is not None:
                self.record.tensors[trainer.step, name, kind] = _spread(gradient)

    def on_step_end(self, trainer: Any, updated: bool) -> None:
        self._updates, model = 0, trainer.model
        for name, parameter in model.named_parameters():
            self.record.tensors[trainer.step, name, "weight"] = _spread(parameter)
        for path, module in model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set:
                    full_name = f"{path}.{name}".lstrip(".")
                    self.record.tensors[trainer.step, full_name, "buffer"] = _spread(buffer)
        self.record.batches = set().union(*trainer.world.all_gather(self.record.batches))

    def on_log(self, trainer: Any, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if name.startswith("eval/") or name in ("train/loss", "train/grad_norm"):
                self.record.metrics[f"step {trainer.step}, {name}"] = float(value)


def _spread(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().to_dense().reshape(-1)
    flat = flat[:: (len(flat) // _KEPT_ELEMENTS) | 1].clone()  # odd, to visit every column
    return torch.view_as_real(flat).flatten().float() if flat.is_complex() else flat.float()
