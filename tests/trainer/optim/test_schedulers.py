import math

import pytest
import torch
from torch.optim import lr_scheduler

from harness import difference, series
from toy import Net, Toy, build, fit, plain_loop
from trainer import TrainConfig, TrainerError
from trainer.optim.optimizers import optimizer_from_flags

pytestmark = pytest.mark.quick


def rates(task=Toy, **settings):
    build("cpu", task, output_dir="run", save_every=0, **settings).fit()
    return series("run", "train/lr")


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    from trainer.metrics.loggers import LOGGERS

    monkeypatch.delitem(LOGGERS, "curves")


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("frequency", [1, 2, 3])
def test_the_rate_equals_a_hand_written_loop_across_a_resume(interval, frequency):
    class Halves(Toy):
        def build_scheduler(self, optimizer, total_steps):
            assert total_steps == 20
            scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
            return {"scheduler": scheduler, "interval": interval, "frequency": frequency}

    rate, expected = 0.1, []
    for epoch in range(1, 6):
        for _ in range(4):
            expected.append(rate)
            if interval == "step" and len(expected) % frequency == 0:
                rate /= 2
        if interval == "epoch" and epoch % frequency == 0:
            rate /= 2
    rates(Halves, max_epochs=5, stop_at_step=11)
    assert rates(Halves, max_epochs=5) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"scheduler": "constant", "warmup": 0.5}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        (
            {"scheduler": "linear", "warmup": 2, "min_learning_rate": 0.02},
            [0.5, 1, 1, 0.8, 0.6, 0.4],
        ),
        ({"scheduler": "cosine"}, [(1 + math.cos(math.pi * n / 6)) / 2 for n in range(6)]),
        (
            {"scheduler": "inverse_sqrt", "warmup": 2, "min_learning_rate": 0.06},
            [0.5, 1, (2 / 3) ** 0.5, 0.5**0.5, 0.4**0.5, 0.6],
        ),
        (
            {"scheduler": "wsd", "warmup": 2, "scheduler_args": {"decay": 0.5}},
            [0.5, 1, 1, 1, 2 / 3, 1 / 3],
        ),
    ],
)
def test_built_in_schedules(settings, factors):
    assert rates(max_steps=6, **settings) == pytest.approx([0.1 * factor for factor in factors])


def test_one_cycle_equals_torchs():
    optimizer = torch.optim.SGD(Net().parameters())
    scheduler, expected = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12), []
    for _ in range(12):
        expected.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    assert rates(scheduler="one_cycle", max_steps=12) == pytest.approx(expected)


class Stalls(Toy):
    def eval_step(self, model, batch):
        # The first rank's samples keep improving, but the mean over all of them does not.
        return {"loss": (batch["id"] - 3.0) * self.step + 5}


@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), ("ddp", 3), ("zero2", 2)])
def test_a_plateau_drops_at_the_same_step_on_any_world_size(backend, ranks):
    settings = dict(
        scheduler="plateau",
        scheduler_args={"patience": 1, "factor": 0.5},
        warmup=2,
        eval_every=2,
        max_steps=11,
    )
    fit(backend, ranks, "run", Stalls, stop_at_step=7, **settings).ok()
    fit(backend, ranks, "run", Stalls, **settings).ok()
    assert series("run", "train/lr") == pytest.approx([0.05, *[0.1] * 5, *[0.05] * 4, 0.025])


@pytest.mark.parametrize(
    ("describe", "words"),
    [
        (lambda o: [lr_scheduler.StepLR(o, 1)], "a dict like"),
        (lambda o: {"scheduler": lr_scheduler.StepLR(o, 1), "interval": "batch"}, "interval"),
        (lambda o: {"scheduler": lr_scheduler.StepLR(o, 1), "frequency": 0}, "frequency"),
        (lambda o: {"scheduler": lr_scheduler.StepLR(o, 1), "intervall": "step"}, "intervall"),
        (lambda o: {"scheduler": lr_scheduler.ReduceLROnPlateau(o)}, "needs a .monitor"),
        (lambda o: {"scheduler": lr_scheduler.ReduceLROnPlateau(o), "monitor": "val"}, "eval/loss"),
        (
            lambda o: {"scheduler": lr_scheduler.StepLR(torch.optim.SGD(Net().parameters()), 1)},
            "another optimizer",
        ),
    ],
)
def test_a_faulty_scheduler_dict_is_refused(describe, words):
    class Faulty(Toy):
        def build_scheduler(self, optimizer, total_steps):
            return describe(optimizer)

    with pytest.raises(TrainerError, match=words):
        rates(Faulty)


def test_norms_and_biases_do_not_decay():
    model = Net()
    decayed, spared = optimizer_from_flags(model, TrainConfig(weight_decay=0.1)).param_groups
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.1, 0)
    assert {model.blocks[0].norm.weight, model.rare.bias} <= set(spared["params"])
    assert model.rare.weight in set(decayed["params"])


def test_the_first_pattern_that_a_name_matches_gives_its_decay():
    model, patterns = Net(), {"rare.bias": 0.3, "rare.*": 0.0, "blocks.0.norm.weight": 0.2}
    config = TrainConfig(weight_decay=0.1, weight_decay_by_name=patterns)
    groups = optimizer_from_flags(model, config).param_groups
    decay = {p: group["weight_decay"] for group in groups for p in group["params"]}
    named = [model.rare.bias, model.rare.weight, model.blocks[0].norm.weight]
    assert [decay.pop(parameter) for parameter in named] == [0.3, 0, 0.2]
    assert all(value == 0.1 * (parameter.ndim > 1) for parameter, value in decay.items())
    with pytest.raises(ValueError, match="no parameter is left for rare"):
        optimizer_from_flags(model, TrainConfig(weight_decay_by_name={"rare": 0.0}))


@pytest.mark.quick
@pytest.mark.oldest
@pytest.mark.parametrize("arguments", [{}, {"betas": (0.8, 0.9), "eps": 1e-3}, {"amsgrad": True}])
def test_the_default_optimizer_takes_torchs_own_step_to_the_bit(arguments):
    def make(parameters):
        return torch.optim.AdamW(parameters, 0.01, weight_decay=0.1, fused=True, **arguments)

    settings = dict(optimizer="adamw", optimizer_args=arguments, decay_norms_and_biases=True)
    settings |= dict(learning_rate=0.01, weight_decay=0.1, sampler="sequential", max_epochs=2)
    build("cpu", output_dir="run", **settings).fit()
    assert difference("run", plain_loop(make_optimizer=make)[0]) == 0


def test_each_cycle_warms_up_again_from_the_floor_to_a_lower_peak():
    arguments = {"cycles": 2, "rewarmup": 4, "peak_factor": 0.5}
    settings = dict(scheduler="linear", scheduler_args=arguments, warmup=2, min_learning_rate=0.01)
    rates(max_steps=12, stop_at_step=7, **settings)
    expected = [0.05, 0.1, 0.1, 0.0775, 0.055, 0.0325, 0.02, 0.03, 0.04, 0.05, 0.05, 0.03]
    assert rates(max_steps=12, **settings) == pytest.approx(expected)
    with pytest.raises(TrainerError, match="no longer than its warm-up"):
        build("cpu", max_steps=8, **settings).fit()


def test_a_cool_down_branches_from_a_checkpoint_and_resumes():
    trunk = dict(scheduler="linear", max_steps=8, keep_every=4, sampler="sequential")
    build("cpu", output_dir="trunk", **trunk).fit()
    branch = trunk | dict(scheduler="cooldown", scheduler_args={"steps": 2})
    rates(resume_from="trunk/checkpoints/step-00000004", stop_at_step=5, **branch)
    with_the_trunks = pytest.approx([0.1, 0.0875, 0.075, 0.0625, 0.0625, 0.03125])
    assert rates(resume_from="trunk/checkpoints/step-00000004", **branch) == with_the_trunks
    assert rates() == with_the_trunks
    assert series("trunk", "train/lr")[-1] == pytest.approx(0.0125)

    factors, made = iter([0.875, 0.75, 0.625, 0.625, 0.3125, 0, 0, 0]), []
    expected, _ = plain_loop(
        make_optimizer=lambda weights: made.append(torch.optim.SGD(weights, 0.1)) or made[0],
        skip=(7, 8),
        after_step=lambda _: made[0].param_groups[0].update(lr=0.1 * next(factors)),
    )
    assert difference("run", expected) < 1e-6
    for source, words in (("trunk", "nothing to cool down"), (None, "--resume_from")):
        with pytest.raises(TrainerError, match=words):
            build("cpu", resume_from=source, **branch).fit()
