"""What one of check mode's runs leaves behind, and the callback that fills it in."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ...callbacks import Callback
from ...checkpoint.fingerprints import fingerprint_dataset
from ...model.sync_batch_norm import batch_norms_of
from ...torch_internals import unsaved_buffer_names
from ...trainer import Trainer

_KEPT_ELEMENTS = 2**13


class TensorKey(NamedTuple):
    step: int
    """Step 0 has the initial weights."""
    name: str
    kind: str
    """weight, buffer or gradient. A step's later updates have "gradient 2" and so on."""


@dataclass
class Record:
    tensors: dict[TensorKey, torch.Tensor] = field(default_factory=dict)
    """In the order of events, so that the first difference is the earliest."""
    metrics: dict[str, float] = field(default_factory=dict)
    """By names such as "step 3, eval/loss"."""
    batch_hashes: set[str] = field(default_factory=set)
    """Of all ranks' micro-batches."""
    draws: set[str] = field(default_factory=set)
    """The parts of the program that drew random numbers. Only runs on whole batches note them."""
    batch_norms: list[str] = field(default_factory=list)
    """The names of the layers that use the statistics of the batch."""
    refusal: str = ""
    """Why this program cannot run with this backend or these settings."""
    fault: str = ""
    """What an audit has found wrong with the program."""
    is_per_micro_batch: bool = False
    """Whether the program says that its loss is meant to depend on the split."""
    crash: str = ""
    """The error output, if the run's process failed."""

    @property
    def has_noise(self) -> bool:
        """Whether the steps would depend on the micro-batch size even in a sound program."""
        return bool(self.draws or self.batch_norms)

    @classmethod
    def load(cls, folder: Path, name: str) -> Self:
        """The record is empty if no run has saved one under this name."""
        path = folder / f"{name}.safetensors"
        if not path.exists():
            return cls()
        with safe_open(path, "pt") as file:
            fields = json.loads(file.metadata()["record"])
            fields["tensors"] = {
                TensorKey(*key): file.get_tensor(str(number))
                for number, key in enumerate(fields["tensors"])
            }
        fields["batch_hashes"] = set(fields["batch_hashes"])
        fields["draws"] = set(fields["draws"])
        return cls(**fields)

    def save(self, folder: Path, name: str) -> None:
        """The tensors are stored by their numbers, and their keys and all else as JSON."""
        tensors = {str(number): each.clone() for number, each in enumerate(self.tensors.values())}
        fields = {
            **vars(self),
            "tensors": list(self.tensors),
            "batch_hashes": sorted(self.batch_hashes),
            "draws": sorted(self.draws),
        }
        save_file(tensors, folder / f"{name}.safetensors", {"record": json.dumps(fields)})


class Recorder(Callback):
    """It comes after the user's callbacks, and so records what they have changed too."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._updates_in_step = 0

    def on_start(self, trainer: Trainer) -> None:
        self.record.batch_norms = list(batch_norms_of(trainer.model))
        collate = trainer.train_fetcher.collate

        def collate_and_hash(samples: Any) -> Any:
            batch = collate(samples)
            self.record.batch_hashes.add(fingerprint_dataset(batch, None)["sha256"])
            return batch

        trainer.train_fetcher.collate = collate_and_hash
        if trainer.step == 0:
            self._keep_weights_and_buffers(trainer)

    def before_update(self, trainer: Trainer) -> None:
        self._updates_in_step += 1
        kind = "gradient" if self._updates_in_step == 1 else f"gradient {self._updates_in_step}"
        for name, parameter in trainer.model.named_parameters():
            if parameter.requires_grad and parameter.grad is not None:
                self._keep(TensorKey(trainer.step, name, kind), parameter.grad)

    def on_step_end(self, trainer: Trainer, updated: bool) -> None:
        self._updates_in_step = 0
        self._keep_weights_and_buffers(trainer)
        for hashes in trainer.world.all_gather(set(self.record.batch_hashes)):
            self.record.batch_hashes.update(hashes)

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if name.startswith("eval/") or name in ("train/loss", "train/grad_norm"):
                self.record.metrics[f"step {trainer.step}, {name}"] = float(value)

    def _keep_weights_and_buffers(self, trainer: Trainer) -> None:
        for name, parameter in trainer.model.named_parameters():
            self._keep(TensorKey(trainer.step, name, "weight"), parameter)
        for path, module in trainer.model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                if name in unsaved_buffer_names(module):
                    continue  # Such a buffer is a cache, whose size may follow the micro-batch's.
                full_name = f"{path}.{name}" if path else name
                self._keep(TensorKey(trainer.step, full_name, "buffer"), buffer)

    def _keep(self, key: TensorKey, tensor: torch.Tensor) -> None:
        """Of a large tensor, keep only an even spread of elements."""
        flat = tensor.detach().to_dense().reshape(-1)
        # Widths are mostly powers of two, so an odd stride visits every column.
        stride = (len(flat) // _KEPT_ELEMENTS) | 1
        kept = flat[::stride].clone()
        if kept.is_complex():
            kept = torch.view_as_real(kept).flatten()
        self.record.tensors[key] = kept.float()
