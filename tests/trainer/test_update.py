"""There is one update. The device clips and skips, and the host waits once, at the step's end."""

import re
import sys
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch

import trainer
from harness import difference, on_ranks, series
from test_bad_steps import Troubled
from toy import Net, Toy, build, call, plain_loop
from trainer.data.batching import to_device
from trainer.update import step_fused_adam
from waits import noting_waits

SETTINGS = dict(sampler="sequential", micro_batch_size=2, optimizer="adamw", max_grad_norm=0.5)
SETTINGS |= dict(learning_rate=0.01, optimizer_args={"eps": 1e-3})  # which tames rounding
ADAMW = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0)
SEVERAL_RANKS = [(backend, 2) for backend in ("ddp", "fsdp", "zero2", "zero3")]


class Counted(Toy):
    def training_step(self, model, batch):  # without the toy's own `is_rare.any()`
        hidden = model.embed(batch["x"])
        for block in model.blocks:
            hidden = block(hidden)
        logits = model.head(hidden).flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, batch["y"].flatten())

    def build_model(self):
        model = Net()
        del model.rare, model.unused, model.temperature  # A rank must ask about unused ones.
        model.blocks = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Linear(7, 7), torch.nn.Tanh()) for _ in range(2)
        )
        return model

    def build_dataset(self, split):
        return super().build_dataset(split) if split == "train" else None

    def build_callbacks(self):
        return [CountsAStep(), *super().build_callbacks()]


class CountedWithoutLossWeight(Counted):
    loss_weight = trainer.Trainer.loss_weight


def is_from_the_model(tensor):
    """The counts of targets are on the host."""
    return tensor.is_floating_point() or tensor.dtype == torch.bool


class CountsAStep(trainer.Callback):
    """From one step's end to the next one's, which takes in a logged row but no audit."""

    def before_update(self, trainer):
        """A callback that looks at nothing must cost no wait."""

    def on_step_end(self, trainer, updated):
        if trainer.step == 12:
            self.stack = ExitStack()
            waits = noting_waits(is_on_device=is_from_the_model, notes_forward=True)
            self.events = self.stack.enter_context(waits)
        if trainer.step == 13:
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
@pytest.mark.parametrize("task", [Counted, CountedWithoutLossWeight])
def test_a_step_waits_once_and_after_its_update(task, backend, ranks, more):
    settings = dict(SETTINGS, output_dir="run", max_steps=15, save_every=0, **more)
    outcome = on_ranks(ranks, call, "fit", backend, task, **settings).ok()
    for output in outcome.outputs:
        # Ranks also read small messages, but only before the step's work and after its one wait.
        messages = "" if ranks == 1 else "(message ){0,2}"
        assert re.search(rf"events: {messages}forward (update )+tolist {messages}\.", output), (
            output
        )


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), *SEVERAL_RANKS])
def test_the_device_clips_and_skips_as_a_plain_loop_would(backend, ranks):
    settings = dict(SETTINGS, output_dir="run", max_epochs=2)
    output = on_ranks(ranks, call, "fit", backend, Troubled, **settings).ok().output
    expected, losses = plain_loop(make_optimizer=ADAMW, clip=0.5, skip=(2, 3, 5))
    assert difference("run", expected) < 1e-5
    assert series("run", "train/loss") == pytest.approx(losses, abs=1e-5)
    assert "step 2 was skipped" in output and "step 3 was skipped" in output


class CountsSteps(Troubled):
    def build_optimizer(self, model):
        optimizer = super().build_optimizer(model)
        optimizer.register_step_post_hook(lambda *_: print("stepped in", self.step))
        return optimizer


@pytest.mark.quick
def test_an_optimizer_that_the_host_decides_for_takes_the_same_steps(capsys):
    """A hook must not run for a skipped step, so such an optimizer cannot skip on the device."""
    build("cpu", Troubled, output_dir="device", max_epochs=2, **SETTINGS).fit()
    build("cpu", CountsSteps, output_dir="host", max_epochs=2, **SETTINGS).fit()
    assert re.findall(r"stepped in (\d)", capsys.readouterr().out) == list("14678")
    assert difference("device", "host") < 1e-6
    assert series("device", "train/grad_norm") == pytest.approx(series("host", "train/grad_norm"))


@pytest.mark.quick
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"lr": torch.tensor(0.1)}])
def test_the_fused_kernel_gives_the_bits_and_the_state_of_torchs_own_step(kind, options):
    ours, torchs = (torch.nn.Parameter(torch.arange(37.0)) for _ in range(2))
    optimizer, reference = (
        kind([p], weight_decay=0.1, fused=True, **options) for p in (ours, torchs)
    )
    for skip in (1.0, 0.0, 1.0, 0.0):
        ours.grad, torchs.grad = ours.detach().sin(), torchs.detach().sin()
        reference.grad_scale, reference.found_inf = torch.tensor(3.0), torch.tensor(skip)
        reference.step()
        rate = optimizer.param_groups[0]["lr"]
        rates = [rate if torch.is_tensor(rate) else torch.tensor(rate, dtype=torch.float64)]
        step_fused_adam(optimizer, rates, reference.grad_scale, reference.found_inf)
    assert torch.equal(ours, torchs) and optimizer.state[ours]["step"] == 2
    torch.testing.assert_close(optimizer.state[ours], reference.state[torchs], rtol=0, atol=0)


def transpose_in_memory(tensor):
    return tensor.T.contiguous().T


class ChangesStrides(trainer.Callback):
    def before_update(self, trainer):
        weight = trainer.model.embed.weight
        weight.grad = transpose_in_memory(weight.grad)

    def on_step_end(self, trainer, updated):
        weight = trainer.model.blocks[0].linear.weight
        weight.data = transpose_in_memory(weight.data) if trainer.step % 2 else weight.contiguous()


@pytest.mark.quick
def test_the_strides_of_a_gradient_or_a_weight_change_nothing():
    task = type("Task", (Toy,), {"build_callbacks": lambda self: [ChangesStrides()]})
    build("cpu", task, output_dir="run", max_epochs=2, **SETTINGS).fit()
    assert difference("run", plain_loop(make_optimizer=ADAMW, clip=0.5)[0]) < 1e-5


# The order of a GPU's waits, as far as a CPU can show it


@pytest.mark.quick
def test_a_copy_to_the_host_is_finished_before_it_is_read():
    with mock.patch.object(torch.Tensor, "to") as to:
        to_device({"x": torch.ones(1)}, torch.device("cpu"))
        to_device({"x": torch.ones(1)}, torch.device("cuda"))
    assert [each.kwargs["non_blocking"] for each in to.call_args_list] == [False, True]


class WritesOften(trainer.Callback):
    def on_step_end(self, trainer, updated):
        trainer.model.blocks[0].linear.bias.data.mul_(0.5)


class WritesInItsEvaluation(Toy):
    def build_callbacks(self):
        return [WritesOften()]

    def eval_loop(self, model, batches):
        with self.whole_weights(model.blocks[1]):
            model.blocks[1].linear.bias.mul_(0.5)
        return super().eval_loop(model, batches)


def events_under_zero_3():
    """w: a write to a shard. s: the gathers' stream waits for ours. g: a gather on that stream."""
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    from trainer.model.shards import Shard

    events = []

    def noting(owner, name, event):
        method = getattr(owner, name)

        def noted(*args, **kwargs):
            events.append(event)
            return method(*args, **kwargs)

        setattr(owner, name, noted)

    stream = mock.Mock(wait_stream=lambda _: events.append("s"))
    DeepSpeedZeRoOffload._DeepSpeedZeRoOffload__allgather_stream = property(
        lambda _: stream if sys._getframe(1).f_globals["__name__"].startswith("trainer") else None,
        lambda *_: None,
    )
    noting(PartitionedParameterCoordinator, "fetch_sub_module", "g")
    noting(torch.optim.SGD, "step", "w")
    noting(Shard, "write", "w")
    call("fit", "zero3", WritesInItsEvaluation, output_dir="run", max_epochs=2)
    return "".join(events)


def test_zero_3_gathers_no_weight_before_it_has_waited_for_the_writes():
    for events in on_ranks(2, events_under_zero_3).ok().results:
        assert events.count("wsg") >= 8 and "wg" not in events
