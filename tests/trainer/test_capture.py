"""A default step is ready for a CUDA graph: from its first forward pass to the end of its update,
it runs the same operations on the same shapes and numbers each time, and reads nothing.
"""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import trainer
from harness import on_ranks, series
from tasks.pretrain import Pretrain
from test_update import Counted
from tiny_models import write_text
from toy import call
from trainer.engines.base import Engine
from trainer.update import Updater
from waits import READS, SIZED_BY_VALUES

STEPS, STEADY = 15, slice(-5, -2)
"""The first steps are audited, and so is the last one, which is saved."""


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def described(value):
            if torch.is_tensor(value):
                return (tuple(value.shape), value.dtype)
            return value if isinstance(value, int | float | torch.dtype) else type(value).__name__

        self.calls.append(
            (function.overloadpacket.__name__, repr(tree_map(described, (args, kwargs))))
        )
        return function(*args, **kwargs or {})


def traced_steps(backend, task, settings):
    traces, stack = [], ExitStack()
    forward_backward, apply = Engine.forward_backward, Updater.apply

    def begin(*arguments):
        traces.append(stack.enter_context(Trace()).calls)
        return forward_backward(*arguments)

    def end(*arguments):
        with stack:
            return apply(*arguments)

    with (
        mock.patch.object(Engine, "forward_backward", begin),
        mock.patch.object(Updater, "apply", end),
    ):
        call("fit", backend, task, output_dir="run", max_steps=STEPS, **settings)
    return traces[STEADY]


class OfOneShape(Counted):
    """Each micro-batch has another number of targets, and so another share of the loss."""

    def build_dataset(self, split):
        draw = torch.Generator().manual_seed(0)
        tokens = torch.randint(5, (200, 2, 6), generator=draw)
        tokens[:, 1, 1:][torch.rand(200, 5, generator=draw) < 0.5] = -100
        return [{"x": x, "y": y} for x, y in tokens] if split == "train" else None

    def build_collator(self):
        return torch.utils.data.default_collate

    def build_callbacks(self):
        return []


class WithoutLossWeight(OfOneShape):
    loss_weight = trainer.Trainer.loss_weight


@pytest.mark.parametrize(
    ("backend", "ranks", "task"),
    [
        ("cpu", 1, OfOneShape),
        ("cpu", 1, WithoutLossWeight),
        ("cpu", 1, Pretrain),
        ("ddp", 2, OfOneShape),
    ],
)
def test_each_step_runs_the_same_operations_while_the_rate_and_the_shares_change(
    backend, ranks, task
):
    settings = dict(optimizer="adamw", scheduler="linear", warmup=0, max_grad_norm=0.5, log_every=1)
    settings |= dict(global_batch_size=8, micro_batch_size=2, learning_rate=0.01, save_every=0)
    if task is Pretrain:
        settings |= dict(train_data=write_text(), width=16, layers=2, context=8, dropout=0.1)
    for first, *others in on_ranks(ranks, traced_steps, backend, task, settings).ok().results:
        for other in others:
            assert [pair for pair in zip(first, other, strict=True) if pair[0] != pair[1]] == []
        names = {name for name, _ in first}
        assert "_fused_adamw_" in names and not names & {*READS, *SIZED_BY_VALUES}
    assert len(set(series("run", "train/lr"))) == STEPS
