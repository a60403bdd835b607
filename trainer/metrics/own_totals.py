"""Metrics that keep their own totals, as torchmetrics' do, must not count a repeated batch."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def metrics_held_by(task: object) -> list[Any]:
    """In its attributes, its model among them."""
    held = (value for value in vars(task).values() if isinstance(value, nn.Module))
    modules = {module: None for each in held for module in each.modules()}
    return [module for module in modules if hasattr(module, "metric_state")]


@contextmanager
def keeping_totals(metrics: list[Any]) -> Iterator[None]:
    totals = [copy.deepcopy(metric.metric_state) for metric in metrics]
    yield
    for metric, kept in zip(metrics, totals, strict=True):
        for name, value in kept.items():
            setattr(metric, name, value)
