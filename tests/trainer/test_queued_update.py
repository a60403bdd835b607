"""With AdamW the device clips and skips, and the host waits once, after the update is queued."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch

import trainer
from harness import difference, on_ranks, series
from test_bad_steps import Troubled
from toy import Net, Toy, call, fit, plain_loop
from trainer.model import writes
from waits import noting_waits

SETTINGS = dict(sampler="sequential", micro_batch_size=2, optimizer="adamw", max_grad_norm=0.5)
SETTINGS |= dict(learning_rate=0.01, optimizer_args={"eps": 1e-3})  # which tames rounding
ADAMW = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0)
SEVERAL_RANKS = [(backend, 2) for backend in ("ddp-buckets", "fsdp", "zero2", "zero3")]


def fit_unwatched(backend, task, **settings):
    """Past a launch's first steps, which compare the weights exactly, and wait for that."""
    writes._FIRST_STEPS = 0
    return call("fit", backend, task, **settings)


class Counted(Toy):
    def training_step(self, model, batch):  # without the toy's own `is_rare.any()`
        hidden = model.embed(batch["x"])
        for block in model.blocks:
            hidden = block(hidden)
        return model.head(hidden).square().mean()

    def build_model(self):
        model = Net()
        model.blocks = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Linear(7, 7), torch.nn.Tanh()) for _ in range(2)
        )
        return model

    def build_dataset(self, split):
        return super().build_dataset(split) if split == "train" else None

    def build_callbacks(self):
        return [CountsAStep(), *super().build_callbacks()]


def is_from_the_model(tensor):
    """The counts of targets are on the host."""
    return tensor.is_floating_point() or tensor.dtype == torch.bool


class CountsAStep(trainer.Callback):
    """From one step's end to the next one's, which takes in a logged row."""

    def on_step_end(self, trainer, updated):
        if trainer.step == 2:
            self.stack = ExitStack()
            self.events = self.stack.enter_context(noting_waits(is_on_device=is_from_the_model))
        if trainer.step == 3:
            self.stack.close()
            print("events:", *self.events, ".")


@pytest.mark.parametrize(
    ("backend", "ranks", "more"),
    [
        ("cpu", 1, {}),
        ("cpu", 1, {"precision": "fp16", "ema_decay": 0.9}),
        *((backend, ranks, {}) for backend, ranks in SEVERAL_RANKS),
    ],
)
def test_a_step_waits_once_and_after_its_update(backend, ranks, more):
    settings = dict(SETTINGS, output_dir="run", max_steps=4, **more)
    outcome = on_ranks(ranks, fit_unwatched, backend, Counted, **settings).ok()
    for output in outcome.outputs:
        *updates, last = output.split("events:")[1].split(" .")[0].split()
        assert set(updates) == {"update"} and last == "tolist"


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), *SEVERAL_RANKS])
def test_the_device_clips_and_skips_as_a_plain_loop_would(backend, ranks):
    settings = dict(SETTINGS, output_dir="run", max_epochs=2)
    output = on_ranks(ranks, fit_unwatched, backend, Troubled, **settings).ok().output
    expected, losses = plain_loop(make_optimizer=ADAMW, clip=0.5, skip=(2, 3, 5))
    assert difference("run", expected) < 1e-5
    assert series("run", "train/loss") == pytest.approx(losses, abs=1e-5)
    assert "step 2 was skipped" in output and "step 3 was skipped" in output


class DecidesOnTheHost(Toy):
    def build_callbacks(self):
        return [type("Looks", (trainer.Callback,), {"before_update": lambda *_: None})()]


@pytest.mark.parametrize(
    ("backend", "ranks", "more"),
    [("cpu", 1, {}), ("fsdp", 2, {"precision": "bf16", "half_weights": True})],
)
def test_the_bits_are_those_of_an_update_that_the_host_decides(backend, ranks, more):
    settings = dict(SETTINGS, max_epochs=2, **more)
    on_ranks(ranks, fit_unwatched, backend, Toy, output_dir="queued", **settings).ok()
    fit(backend, ranks, "waited", DecidesOnTheHost, **settings).ok()
    assert difference("queued", "waited") == 0
    assert series("queued", "train/grad_norm") == series("waited", "train/grad_norm")


class WritesLate(Toy):
    def training_step(self, model, batch):
        if self.step == 3:
            model.embed.weight.data.add_(batch["id"].sum() / 100)
        return super().training_step(model, batch)


@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), ("ddp-buckets", 2), ("fsdp", 2)])
def test_a_write_in_the_forward_pass_holds_the_update_back(backend, ranks):
    settings = dict(SETTINGS, output_dir="run")
    outcome = on_ranks(ranks, fit_unwatched, backend, WritesLate, **settings)
    outcome.refused("The forward pass writes to embed.weight")
