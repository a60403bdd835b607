"""Callbacks with which some of check mode's runs depart from the user's program."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...callbacks import Callback
from ...data.seeding import seed_generators
from ...model.sync_batch_norm import batch_norms_of
from ...trainer import Trainer
from .dataset_wrapper import DatasetWrapper, loads_whole_micro_batches

_DROPOUT_FUNCTIONS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}


class AddRounding(Callback):
    """Disturb the gradients as rounding would, to measure how much this program enlarges that.

    Adam makes a full step of it where the true gradient is zero, and Muon rounds to bf16.
    """

    def before_update(self, trainer: Trainer) -> None:
        gradients = []
        for parameter in trainer.model.parameters():
            if parameter.grad is None or parameter.grad.is_sparse:
                continue
            if parameter.numel():
                gradients.append(parameter.grad)

        largest = max((gradient.abs().max() for gradient in gradients), default=0)
        generator = torch.Generator().manual_seed(trainer.step)
        for gradient in gradients:
            # An exact zero, as in an embedding's unused row, is zero in any order of summation.
            noise = torch.randn(gradient.shape, generator=generator) * (gradient != 0)
            gradient += noise * (2e-6 * gradient.abs().max() + 1e-7 * largest)


class FreezeBatchNorm(Callback):
    """With its running statistics, BatchNorm treats a sample alike in any micro-batch."""

    def on_start(self, trainer: Trainer) -> None:
        for module in batch_norms_of(trainer.model).values():
            module.eval()


class SeedEachSample(Callback):
    """Augment a sample alike in any micro-batch, where the dataset loads samples one by one."""

    def __init__(self) -> None:
        self.has_applied = False

    def on_start(self, trainer: Trainer) -> None:
        fetcher = trainer.train_fetcher
        if fetcher.is_stream or loads_whole_micro_batches(fetcher.dataset):
            return
        fetcher.dataset = DatasetWrapper(fetcher.dataset, _load_seeded_by_index)
        self.has_applied = True


def _load_seeded_by_index(dataset: Any, indices: list[int]) -> list[Any]:
    samples = []
    for index in indices:
        seed_generators("check", index)
        samples.append(dataset[index])
    return samples


class TurnOffDropout(Callback):
    """Both in the modules that have a rate, and in calls such as `F.dropout(x, 0.1)`."""

    def __init__(self) -> None:
        self._mode = _SkipDropoutCalls()

    def on_start(self, trainer: Trainer) -> None:
        # A fused kernel, such as an LSTM's, takes its module's rate and calls no dropout function.
        for module in trainer.model.modules():
            for name, value in vars(module).items():
                if isinstance(value, float) and _is_dropout_rate(module, name):
                    setattr(module, name, 0.0)
        self._mode.__enter__()

    def on_end(self, trainer: Trainer) -> None:
        self._mode.__exit__(None, None, None)


def _is_dropout_rate(module: nn.Module, attribute: str) -> bool:
    if attribute == "p":
        return "Dropout" in type(module).__name__
    return "dropout" in attribute


class _SkipDropoutCalls(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__name__", "") in _DROPOUT_FUNCTIONS:
            return args[0]
        kwargs = kwargs or {}
        if "dropout_p" in kwargs:  # This is how scaled_dot_product_attention takes its rate.
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)
