"""Promise 1: every backend, world size and micro-batch size applies the same update."""

from functools import partial

import pytest
import torch
from torch import nn

from harness import GPUS, difference, series, weights, with_marks
from toy import BACKENDS, ENGINES, EVERYWHERE, FOUR, NOISY, Net, Toy, fit, make_samples, plain_loop

IN_ORDER = dict(sampler="sequential", max_epochs=2)
OFFLOADED = [name for name in BACKENDS if "offload" in name]
HAS_FP16 = GPUS or (
    torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("backend", "ranks"),
    [
        pytest.param("cpu", 1, marks=[pytest.mark.quick, pytest.mark.gpu]),
        *with_marks([(engine, 1) for engine in ENGINES], gpu=[("fsdp", 1)]),
        *(pytest.param(engine, 2, marks=pytest.mark.gpu) for engine in ENGINES),
        *(pytest.param(engine, 3, marks=pytest.mark.quick) for engine in ENGINES),
        *with_marks(
            [(engine, 3) for engine in OFFLOADED], gpu=[("fsdp-offload", 3), ("zero3-offload", 3)]
        ),
    ],
)
def test_equals_a_plain_full_batch_loop(backend, ranks):
    # 26 samples in batches of 8 leave a last batch of 2, smaller than 3 ranks.
    fit(backend, ranks, "run", micro_batch_size={1: 3, 2: None, 3: 1}[ranks], **IN_ORDER).ok()
    expected, losses = plain_loop()
    assert difference("run", expected) < 1e-5
    assert series("run", "train/loss") == pytest.approx(losses, abs=1e-5)


@pytest.mark.parametrize(
    "engine",
    with_marks(
        [*ENGINES, *OFFLOADED],
        sweep=["fsdp-offload", "zero1-offload", "zero3-offload"],
        gpu=["ddp", "fsdp", "zero2"],
    ),
)
@pytest.mark.oldest
def test_equals_one_process_with_shuffling_dropout_and_augmentation(engine):
    fit("cpu", 1, "one", **NOISY).ok()
    fit(engine, 3, "many", **NOISY).ok()
    assert difference("one", "many") < 1e-5
    for name in ("train/grad_norm", "eval/loss"):
        assert series("many", name) == pytest.approx(series("one", name), rel=1e-4)


@pytest.mark.parametrize(("backend", "ranks"), EVERYWHERE)
@pytest.mark.oldest
def test_clipping_and_decay_leave_unused_parameters_at_rest(backend, ranks):
    settings = dict(
        weight_decay=0.05, decay_norms_and_biases=True, optimizer_args={"momentum": 0.9}
    )
    fit(backend, ranks, "run", max_grad_norm=0.2, micro_batch_size=3, **settings, **IN_ORDER).ok()
    optimizer = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.05)
    assert difference("run", plain_loop(make_optimizer=optimizer, clip=0.2)[0]) < 1e-5


RECOMPUTE = {"activation_checkpointing": True}
COMPILE = {"compile": True, "compile_backend": "eager"}


@pytest.mark.parametrize(
    ("option", "backend", "ranks"),
    with_marks(
        [(option, *each) for option in (RECOMPUTE, COMPILE) for each in [*FOUR, ("zero2", 2)]],
        gpu=[(RECOMPUTE, "cpu", 1), (RECOMPUTE, "fsdp", 2)],
    ),
)
@pytest.mark.oldest
def test_recomputing_and_compiling_change_nothing(backend, ranks, option):
    fit("cpu", 1, "plain", **NOISY).ok()
    fit(backend, ranks, "run", **NOISY, **option).ok()
    assert difference("plain", "run") < 1e-5


class CountsCalls(Toy):
    def build_model(self):
        model = super().build_model()
        model.blocks[0].norm.register_forward_pre_hook(lambda *_: print("norm called"))
        return model

    def build_dataset(self, split):
        return make_samples(8) if split == "train" else None


def test_activation_checkpointing_runs_blocks_twice():
    outcome = fit("cpu", 1, "run", CountsCalls, activation_checkpointing=True).ok()
    assert outcome.output.count("norm called") == 2


@pytest.mark.parametrize(
    ("half_weights", "precision", "backend", "ranks"),
    with_marks(
        [
            (half_weights, precision, backend, ranks)
            for half_weights in (False, True)
            for precision in ("bf16", "fp16")
            for backend, ranks in [*FOUR, ("zero0", 2), ("zero2", 2)]
        ],
        gpu=[
            (False, "bf16", "cpu", 1),
            (False, "fp16", "ddp", 2),
            (True, "bf16", "fsdp", 2),
            (True, "bf16", "zero3", 2),
            (True, "fp16", "zero2", 2),
        ],
    ),
)
@pytest.mark.oldest
def test_half_precision_stays_near_fp32(backend, ranks, precision, half_weights):
    settings = dict(precision=precision, half_weights=half_weights, micro_batch_size=2)
    outcome = fit(backend, ranks, "run", **settings, **IN_ORDER)
    needs_another_cpu = backend.startswith("zero") and precision == "fp16" and not HAS_FP16
    if half_weights and (backend == "zero0" or needs_another_cpu):
        outcome.refused("--half_weights")
        return
    outcome.ok()
    skipped = [step for step in range(1, 9) if f"step {step} was skipped" in outcome.output]
    assert len(skipped) < 4
    assert 1e-6 < difference("run", plain_loop(skip=skipped)[0]) < 0.02
    assert weights("run")["embed.weight"].dtype == torch.float32


class SomeWithoutTargets(Toy):
    def build_dataset(self, split):
        samples = make_samples(26)
        for index in (0, 1, 4, 9, 25):
            samples[index]["y"] = torch.full_like(samples[index]["y"], -100)
        return samples


@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), ("ddp", 3), ("fsdp", 3), ("zero3", 3)])
@pytest.mark.oldest
def test_a_micro_batch_without_targets_becomes_padding(backend, ranks):
    fit(backend, ranks, "run", SomeWithoutTargets, micro_batch_size=1, **IN_ORDER).ok()
    samples = SomeWithoutTargets.build_dataset(None, "train")
    assert difference("run", plain_loop(samples=samples)[0]) < 1e-5


class Roundabout(Net):
    def score(self, batch):
        return self(batch)


class UsesTheModelFreely(Toy):
    def build_model(self):
        return Roundabout()

    def training_step(self, model, batch):
        assert type(model) is Roundabout
        twice = super().training_step(model, batch) + super().training_step(model.score, batch)
        return twice / 2 + 0.01 * model.rare.weight.square().sum()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.oldest
def test_a_step_may_call_methods_call_twice_and_read_weights(engine):
    fit("cpu", 1, "one", UsesTheModelFreely, **IN_ORDER).ok()
    fit(engine, 2, "many", UsesTheModelFreely, **IN_ORDER).ok()
    assert difference("one", "many") < 1e-5


class Expert(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1, 1))


class PicksAnExpert(Toy):
    def build_model(self):
        return nn.ModuleList([Expert(), Expert()])

    def build_dataset(self, split):
        return make_samples(8) if split == "train" else None

    def training_step(self, model, batch):
        return model[int(batch["id"][0]) // 4](batch["noise"][:, None]).square().mean()


@pytest.mark.parametrize("engine", ["fsdp", "zero2", "zero3"])
def test_ranks_that_call_different_blocks_are_refused_and_the_remedy_works(engine):
    settings = dict(sampler="sequential", micro_batch_size=4, per_micro_batch_loss=True)
    fit(engine, 2, "refused", PicksAnExpert, **settings).refused(
        "different blocks", "--blocks none"
    )
    fit(engine, 2, "many", PicksAnExpert, blocks=["none"], **settings).ok()
    fit("cpu", 1, "one", PicksAnExpert, **settings).ok()
    assert difference("one", "many") < 1e-6


@pytest.mark.parametrize("engine", ["fsdp", "zero1"])
def test_a_matrix_optimizer_is_shown_whole_tensors(engine):
    settings = dict(optimizer="adafactor", learning_rate=0.01, **IN_ORDER)
    assert "steps the whole model" in fit(engine, 2, "run", **settings).ok().output
    expected, _ = plain_loop(make_optimizer=partial(torch.optim.Adafactor, lr=0.01))
    assert difference("run", expected) < 1e-5


@pytest.mark.quick
def test_blocks_are_found_or_named():
    from trainer import TrainerError
    from trainer.model.blocks import find_blocks

    model = Net()
    for names in ([], ["Block"], ["blocks.*"], ["Block", "LayerNorm"]):
        assert find_blocks(model, names) == list(model.blocks)
    assert find_blocks(model, ["head", "rare"]) == [model.rare]  # the head is tied
    with pytest.raises(TrainerError, match="classes are: Block"):
        find_blocks(model, ["Blok"])
