"""Several optimizers, whole-batch losses and generated samples take a plain loop's step."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import own_steps
import trainer
from harness import Job, difference, on_ranks, rows, series, weights
from own_steps import WAYS, Contrastive, Gan, TwoDenominators, in_a_plain_loop
from toy import build, call, fit

SETTINGS = dict(global_batch_size=own_steps.BATCH, micro_batch_size=3, max_steps=own_steps.STEPS)
SETTINGS |= dict(max_grad_norm=own_steps.CLIP, sampler="sequential", save_every=0, timeout=30)
SETTINGS |= dict(log_every=1)


def train(backend, way, folder="run", **flags):
    return call("fit", backend, way, output_dir=str(folder), **SETTINGS | way.flags | flags)


def train_each(backend, folder, ways=WAYS, **flags):
    for way in ways:
        train(backend, way, Path(folder, way.__name__), **flags)
    return flags.get("stop_at_step") or {way: weights(Path(folder, way.__name__)) for way in ways}


@cache
def results(backend, ranks):
    with TemporaryDirectory() as folder:
        return Job(ranks, train_each, backend, folder).wait(200).ok().results[0]


USUAL = [("cpu", 1), ("ddp", 3), ("ddp", 2), ("fsdp", 2)]
SLOW = [("zero0", 2), ("zero2", 3), ("zero2-offload", 2)]
SWEPT = [("fsdp", 3), ("zero1", 3), ("zero3", 3), ("zero3", 1)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("backend", "ranks"),
    [
        *(pytest.param(*each, marks=pytest.mark.oldest) for each in USUAL),
        pytest.param("zero3", 2, marks=[pytest.mark.oldest, pytest.mark.slow]),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW),
        *(pytest.param(*each, marks=pytest.mark.sweep) for each in SWEPT),
    ],
)
def test_equals_a_plain_loop(backend, ranks, way):
    assert difference(results(backend, ranks)[way], in_a_plain_loop(way)) < 1e-5


@pytest.mark.slow
def test_a_run_is_handed_from_backend_to_backend():
    for backend, ranks, stop in (("fsdp", 2, 1), ("ddp", 3, 2), ("zero2", 2, 4)):
        on_ranks(ranks, train_each, backend, "runs", stop_at_step=stop).ok()
    for way, found in on_ranks(1, train_each, "cpu", "runs").ok().results[0].items():
        assert difference(found, in_a_plain_loop(way)) < 1e-5, way


@pytest.mark.parametrize(
    ("backend", "flags"),
    [
        ("ddp", dict(precision="fp16")),
        ("ddp", dict(precision="fp16", half_weights=True)),
        pytest.param("fsdp", dict(precision="bf16", half_weights=True), marks=pytest.mark.slow),
        pytest.param("zero2", dict(precision="bf16", half_weights=True), marks=pytest.mark.slow),
        pytest.param("fsdp", dict(activation_checkpointing=True), marks=pytest.mark.slow),
    ],
)
def test_in_half_precision_and_with_recomputing(backend, flags):
    ways = [own_steps.SimultaneousGan, Contrastive, TwoDenominators, own_steps.SyncsBatchNorm]
    found = on_ranks(2, with_a_low_loss_scale, backend, "runs", ways, **flags).ok().results[0]
    for way in ways:
        tolerance = {"fp16": 1e-2, "bf16": 1e-1}.get(flags.get("precision"), 1e-5)
        assert difference(found[way], in_a_plain_loop(way)) < tolerance, way


def with_a_low_loss_scale(*args, **flags):
    """So that no step is spent on finding it."""

    class Lowers(trainer.Callback):
        def on_start(self, run):
            run.loss_scaler.scale = min(run.loss_scaler.scale, 64)

    own_steps.Way.build_callbacks = lambda self: [Lowers()]
    return train_each(*args, **flags)


class Noisy(Contrastive):
    def encode(self, model, batch):
        return super().encode(model, {**batch, "x": F.dropout(batch["x"], 0.5)})

    def draws(self, model, batch):
        return torch.rand(len(batch["x"]))

    def train_batch(self, step):
        assert not torch.equal(step.gather(self.draws), step.gather(self.draws))
        super().train_batch(step)


def test_each_pass_draws_its_own_noise_and_a_joint_loss_replays_it():
    on_ranks(1, train, "cpu", Noisy, "one").ok()
    on_ranks(2, train, "fsdp", Noisy, "two").ok()
    assert difference("one", "two") < 1e-5 < difference("one", in_a_plain_loop(Contrastive))


class NotesUpdates(trainer.Callback):
    def before_update(self, run):
        with_gradients = {
            k.split(".")[0] for k, p in run.model.named_parameters() if p.grad is not None
        }
        assert with_gradients == {run.updating_optimizer}
        return "it is told to" if (run.step, run.updating_optimizer) == (2, "critic") else None


class Watched(own_steps.DropsOneUpdate):
    def build_callbacks(self):
        return [*super().build_callbacks(), NotesUpdates()]

    def train_batch(self, step):
        for name in ("critic", "generator"):
            step.backward(getattr(self, f"{name}_loss"), name)
            assert step.update(name) == ((self.step, name) not in [(2, "critic"), (4, "generator")])
        assert step.updated


def test_each_optimizer_has_its_own_guard_schedule_and_logs():
    flags = dict(skip_loss_spikes=6, log_layer_norms=True)
    output = on_ranks(2, train, "ddp", Watched, **flags).ok().output
    assert "the generator update of step 4 was skipped" in output
    assert [row["step"] for row in rows("run", "train/generator/loss")] == [1, 2, 3, 5, 6]
    assert series("run", "train/critic/lr") == pytest.approx(
        0.1 * 0.9 ** np.array([0, 1, 1, 2, 3, 4])
    )
    assert series("run", "train/generator/lr")[-1] == pytest.approx(0.2 * 0.9**4)
    last = rows("run", "train/loss")[-1]
    assert last["train/loss"] == last["train/critic/loss"] + last["train/generator/loss"]
    for name in ("critic", "generator"):
        layers = [value for key, value in last.items() if key.startswith(f"grad_norm/{name}.")]
        assert np.linalg.norm(layers) == pytest.approx(last[f"train/{name}/grad_norm"], rel=1e-5)
    assert last["train/skipped_steps"] == 0


def test_each_term_is_logged_as_its_own_mean():
    on_ranks(2, train, "ddp", TwoDenominators, stop_at_step=1).ok()
    task = build("cpu", TwoDenominators)
    torch.manual_seed(0)
    batch = torch.utils.data.default_collate(task.build_dataset("train")[:7])
    expected = {k: v.item() for k, v in task.training_step(task.build_model(), batch).items()}
    (row,) = rows("run", "train/loss")
    assert {name: row[f"train/{name}"] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert row["train/loss"] == pytest.approx(sum(expected.values()), abs=1e-6)


def on_rank_0(self, first, second):
    return first if self.world.is_main else second


def with_own_generator(model, batch):
    return model.critic(batch["x"]) * np.random.default_rng().normal()


def with_a_write(model, batch):
    model.critic[0].bias.data.add_(1e-5)
    return model.critic(batch["x"])


MISTAKES = {
    "no optimizer 'critik'. build_optimizer returned critic, generator": (
        lambda self, step: step.backward(self.critic_loss, "critik")
    ),
    "step.update(optimizer='generator') has no gradients": (
        lambda self, step: (step.backward(self.critic_loss, "critic"), step.update("generator"))
    ),
    "without an update. End it with step.update(optimizer='generator')": (
        lambda self, step: (step.backward(self.critic_loss), step.update("critic"))
    ),
    "step.backward(optimizer='critic') on rank 0, step.backward(optimizer='generator') on rank 1": (
        lambda self, step: step.backward(self.critic_loss, on_rank_0(self, "critic", "generator"))
    ),
    "step.backward() on rank 0, no more on rank 1": (
        lambda self, step: self.world.is_main and step.backward(self.critic_loss)
    ),
    "different calls: step.with_samples(": lambda self, step: step.with_samples([self.world.rank]),
    "has 1 rows for a batch of 3": (
        lambda self, step: step.gather(lambda _, batch: batch["y"][: on_rank_0(self, None, 1)])
    ),
    "got two different results": (
        lambda self, step: step.backward_joint(with_own_generator, lambda _, y: y.std())
    ),
    "writes to critic.0.bias": lambda self, step: step.backward_joint(
        with_a_write, lambda _, y: y.std()
    ),
}
OPTIMIZERS = {
    "a and b both hold critic.0.bias": lambda m: {
        "a": own_steps.sgd(m),
        "b": own_steps.sgd(m.critic),
    },
    "a dict that names them": lambda m: [own_steps.sgd(m)],
    "goes in build_scheduler": lambda m: {"optimizer": own_steps.sgd(m), "lr_scheduler": None},
}


def make_each_mistake(backend):
    parts = [{"train_batch": mistake} for mistake in MISTAKES.values()]
    parts += [{"build_optimizer": staticmethod(each)} for each in OPTIMIZERS.values()]
    messages = []
    for number, own in enumerate(parts):
        with pytest.raises(SystemExit) as refusal:
            train(backend, type("Mistaken", (Gan,), own), number)
        messages.append(str(refusal.value))
    return messages


@pytest.mark.parametrize("backend", ["ddp", "fsdp", pytest.param("zero3", marks=pytest.mark.slow)])
def test_bad_use_gets_an_error_on_every_rank(backend):
    for messages in on_ranks(2, make_each_mistake, backend).ok().results:
        for words, message in zip([*MISTAKES, *OPTIMIZERS], messages, strict=True):
            assert words in message


@pytest.mark.quick
def test_a_resume_needs_the_same_optimizers():
    train("cpu", Gan, stop_at_step=1)
    with pytest.raises(SystemExit, match="was SGD as critic, SGD as generator and is now SGD as a"):
        train("cpu", own_steps.TwoOptimizersOneLoss)
    state = json.loads(Path("run/checkpoints/step-00000001/state.json").read_text())
    assert state["schedule-critic"]["updates"] == 1 + state["schedule-generator"]["updates"]


@pytest.mark.quick
def test_a_missing_term_is_named():
    forgets = type("Forgets", (TwoDenominators,), {"training_step": lambda *_: {"common": 0}})
    with pytest.raises(SystemExit, match="It has no rare"):
        train("cpu", forgets)


class WithTorchsOwnLayer(own_steps.SyncsBatchNorm):
    def build_model(self):
        model = super().build_model()
        model[2] = nn.SyncBatchNorm.convert_sync_batchnorm(model[2])
        return model


def test_a_run_says_when_batch_norm_depends_on_the_layout():
    unsynced = on_ranks(2, train, "ddp", own_steps.SyncsBatchNorm, "a", sync_batch_norm=False)
    assert unsynced.ok().output.count("--micro_batch_size 4 with --sync_batch_norm") == 1
    assert "BatchNorm" not in on_ranks(2, train, "ddp", WithTorchsOwnLayer).ok().output
    expected = in_a_plain_loop(own_steps.SyncsBatchNorm)
    assert difference("run", expected) < 1e-5 < difference("a", expected)


class HasARareTask(own_steps.Gan):
    def loss_weight(self, batch):
        return {"critic": len(batch["id"]), "generator": 0}

    def train_batch(self, step):
        step.backward(lambda *given: {"critic": self.critic_loss(*given)}, "critic")
        step.backward(lambda *given: {"generator": self.generator_loss(*given)}, "generator")
        step.update()


class MisspellsATerm(own_steps.TwoDenominators):
    def train_batch(self, step):
        terms = self.training_step
        step.backward(
            lambda *given: dict(zip(["common", "rar"], terms(*given).values(), strict=True))
        )
        step.update()


@pytest.mark.quick
def test_what_is_left_untrained_is_named():
    output = fit("cpu", 1, "a", HasARareTask, max_steps=3, max_bad_steps=2).ok().output
    assert "step.update('generator') was never applied" in output
    assert "rar is only logged" in fit("cpu", 1, "b", MisspellsATerm).ok().output
