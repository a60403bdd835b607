"""Callbacks with which some runs of `--mode check` depart from the user's program."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..callbacks import Callback
from ..data.seeding import seed_generators
from ..model.sync_batch_norm import batch_norms_of
from .check_plain import UNSPLIT

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}


class WholeBatches(Callback):
    """The flag cannot say this, as a sampler's batches may be larger than --global_batch_size."""

    def on_start(self, trainer: Any) -> None:
        trainer.config.micro_batch_size = UNSPLIT


class AddRounding(Callback):
    """Disturb the gradients as rounding would, to see how far this program carries that.

    Adam makes a full step of it where the true gradient is zero, and Muon rounds to bf16.
    """

    def before_update(self, trainer: Any) -> None:
        found = (parameter.grad for parameter in trainer.model.parameters())
        gradients = [g for g in found if g is not None and g.numel() and not g.is_sparse]
        largest = max((gradient.abs().max() for gradient in gradients), default=0)
        generator = torch.Generator().manual_seed(trainer.step)
        for gradient in gradients:
            noise = torch.randn(gradient.shape, generator=generator) * (gradient != 0)
            gradient += noise * (2e-6 * gradient.abs().max() + 1e-7 * largest)


class FreezeBatchNorm(Callback):
    def on_start(self, trainer: Any) -> None:
        for module in batch_norms_of(trainer.model).values():
            module.eval()


class WithoutNoise(Callback):
    """Dropout and augmentation are seeded by micro-batch, so two sizes would draw differently."""

    def __init__(self) -> None:
        self.seeds_each_sample = False
        self._mode = _WithoutDropout()

    def on_start(self, trainer: Any) -> None:
        for module in trainer.model.modules():  # for those that a fused kernel applies
            for name, value in vars(module).items():
                is_rate = "dropout" in name or (name == "p" and "Dropout" in type(module).__name__)
                if is_rate and isinstance(value, float):
                    setattr(module, name, 0.0)
        fetcher = trainer.train_fetcher
        if not (fetcher.is_stream or hasattr(fetcher.dataset, "__getitems__")):
            fetcher.dataset, self.seeds_each_sample = _SeededBySample(fetcher.dataset), True
        self._mode.__enter__()

    def on_end(self, trainer: Any) -> None:
        self._mode.__exit__(None, None, None)


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _DROPOUTS:
            return args[0]
        if kwargs and "dropout_p" in kwargs:
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **(kwargs or {}))


class _SeededBySample:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __getitem__(self, index: int) -> Any:
        seed_generators("check", index)
        return self.dataset[index]
