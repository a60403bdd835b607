"""A bad batch changes nothing, on any backend."""

from functools import partial
from pathlib import Path

import pytest
import torch

from harness import difference, series
from toy import EVERYWHERE, Toy, fit, plain_loop

SETTINGS = dict(
    sampler="sequential", max_epochs=2, micro_batch_size=2, optimizer_args={"momentum": 0.9}
)
MOMENTUM = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


class Troubled(Toy):
    """Each kind of trouble strikes one micro-batch, and so one rank."""

    def loss_weight(self, batch):
        return 0 if self.step == 5 else super().loss_weight(batch)

    def training_step(self, model, batch):
        loss = super().training_step(model, batch)
        if self.step == 2 and 10 in batch["id"]:
            return loss + float("inf")  # the gradient itself is finite
        if self.step == 3 and 23 in batch["id"]:
            loss.register_hook(lambda gradient: gradient * float("nan"))
        return loss


@pytest.mark.parametrize(
    ("backend", "ranks"), [*EVERYWHERE, ("zero2-offload", 2), ("zero3-offload", 2)]
)
def test_a_bad_step_is_dropped_whole(backend, ranks):
    output = fit(backend, ranks, "run", Troubled, **SETTINGS).ok().output
    expected, losses = plain_loop(make_optimizer=MOMENTUM, skip=(2, 3, 5))
    assert difference("run", expected) < 1e-5
    assert series("run", "train/loss") == pytest.approx(losses, abs=1e-5)
    assert series("run", "train/skipped_steps") == [0, 1, 2, 2, 3, 3, 3, 3]
    assert "step 2 was skipped" in output and "no targets" in output


@pytest.mark.quick
def test_the_scheduler_waits_for_a_real_update():
    fit("cpu", 1, "run", Troubled, scheduler="linear", **SETTINGS).ok()
    updates_before = [0, 1, 1, 1, 2, 2, 3, 4]
    assert series("run", "train/lr") == pytest.approx([0.1 * (1 - n / 8) for n in updates_before])


class Spiky(Toy):
    def training_step(self, model, batch):
        return super().training_step(model, batch) * (100 if self.step == 14 else 1)


@pytest.mark.parametrize(("backend", "ranks"), [*EVERYWHERE, ("zero2-offload", 2)])
def test_a_spike_is_dropped_if_asked(backend, ranks):
    settings = {**SETTINGS, "max_epochs": 4, "skip_loss_spikes": 6}
    assert "spike" in fit(backend, ranks, "run", Spiky, **settings).ok().output
    assert difference("run", plain_loop(4, MOMENTUM, skip=(14,))[0]) < 1e-5


class Hopeless(Toy):
    def training_step(self, model, batch):
        return super().training_step(model, batch) * float("nan")


def test_a_run_of_bad_steps_aborts():
    fit("ddp", 2, "long", Hopeless, max_steps=50, max_bad_steps=3).refused("3 steps in a row")
    fit("ddp", 2, "short", Hopeless, max_steps=2).refused("Every step was skipped")
    fit("cpu", 1, "half", Hopeless, max_steps=50, precision="fp16").refused("10 steps in a row")
    assert not list(Path().glob("*/model.safetensors"))


class Overflows(Toy):
    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=1e38, weight_decay=1e10)


def test_weights_that_an_update_ruined_are_never_saved():
    fit("fsdp", 2, "run", Overflows, max_steps=1).refused("is not finite")
    assert not list(Path("run/checkpoints").iterdir())
