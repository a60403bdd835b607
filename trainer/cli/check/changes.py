"""Callbacks with which some of check mode's runs depart from the user's program."""

from typing import Any

import torch

from ...audits.noise import SkipDropoutCalls, zero_dropout_rates
from ...callbacks import Callback
from ...data.seeding import seed_generators
from ...model.sync_batch_norm import batch_norms_of
from ...trainer import Trainer
from .dataset_wrapper import DatasetWrapper, loads_whole_micro_batches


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
        self._mode = SkipDropoutCalls()

    def on_start(self, trainer: Trainer) -> None:
        zero_dropout_rates(trainer.model)
        self._mode.__enter__()

    def on_end(self, trainer: Trainer) -> None:
        self._mode.__exit__(None, None, None)
