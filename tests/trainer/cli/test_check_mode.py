"""`--mode check` passes sound trainers and catches planted mistakes."""

import random
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import own_steps
import trainer
from harness import ROOT, on_ranks, shell
from tiny_models import make_model, write_reviews, write_sums, write_text
from toy import VOCABULARY, Net, Toy, build, fit
from trainer.cli.check import _comparisons
from trainer.cli.check_compare import compare
from trainer.cli.check_record import Record
from trainer.cli.check_runs import run_cases

PROGRAM = """
import sys
sys.path[:0] = {paths!r}
import numpy as np
from torch import nn
import toy, trainer

class Unseeded(toy.Augmented):
    def __getitem__(self, index):
        return {{**self.samples[index], "noise": np.random.default_rng().random()}}

class Normed(toy.Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(toy.VOCABULARY)

    def forward(self, batch):
        return self.norm(super().forward(batch).transpose(1, 2)).transpose(1, 2)

class Sparse(toy.Net):
    def __init__(self):
        super().__init__()
        self.extra = nn.Embedding(toy.VOCABULARY, toy.VOCABULARY, sparse=True)

    def forward(self, batch):
        return super().forward(batch) + self.extra(batch["x"])

class Mine(toy.Toy, trainer.FSDPTrainer):
    {mistake}

Mine.main()
"""


def check(mistake, *flags):
    Path("mine.py").write_text(
        PROGRAM.format(paths=[str(ROOT), str(ROOT / "tests")], mistake=mistake)
    )
    return shell(sys.executable, "mine.py", "--mode=check", "--output_dir=real", *flags)


def rows_in_one_process(task, settings):
    """The rows that need no launch of their own."""
    run_cases(build("cpu", task, **settings), Path.cwd())
    load = partial(Record.load, Path.cwd())
    return {each.run: compare(each, load) for each in _comparisons(load("plain"), {})}


def rows(task, **settings):
    return on_ranks(1, rows_in_one_process, task, settings).ok().results[0]


def verdicts(task, **settings):
    return [row.verdict for row in rows(task, **settings).values()]


@pytest.mark.slow
def test_a_sound_trainer_passes_and_no_folder_is_written():
    flags = ["--dropout=0.2", "--augment", "--optimizer=adamw", "--precision=bf16"]
    output = check("pass", *flags).ok().output
    assert output.count("  same") == 12 and "ZeRO-3, 2 ranks" in output
    assert "--precision" in output and "turns dropout off" in output and "Every run" not in output
    assert not Path("real").exists() and not Path("runs").exists()


class Shifted(Net):
    """Softmax does not see a shift of all logits, so its true gradient is zero."""

    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.zeros(8))

    def forward(self, batch):
        return super().forward(batch) + self.shift[: batch["x"].shape[1], None]


class Clamp(trainer.Callback):
    def before_update(self, trainer):
        trainer.model.temperature.grad.mul_(3)

    def on_step_end(self, trainer, updated):
        trainer.model.embed.weight.data.clamp_(-1, 1)


class Elaborate(Toy):
    def build_model(self):
        return Shifted()

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-12)

    def build_callbacks(self):
        return [*super().build_callbacks(), Clamp()]

    def train_batch(self, step):
        for _ in range(2):
            step.backward(self.training_step)
            step.update()


def test_the_users_own_step_optimizer_and_callbacks_raise_no_false_alarm():
    found = rows(Elaborate, scheduler="cosine", max_grad_norm=0.1, ema_decay=0.5)
    assert [row.verdict for row in found.values()] == ["same"] * 4, found
    assert max(gap.size for gap in found["one"].gaps if gap.name == "shift") > 1e-3
    weights = Record.load(Path.cwd(), "plain").tensors
    assert weights[3, "embed.weight", "weight"].max() == 1


@pytest.mark.parametrize("way", [own_steps.SimultaneousGan, own_steps.JointForOneOptimizer])
def test_several_optimizers_and_joint_losses_are_checked(way):
    settings = dict(global_batch_size=7, max_grad_norm=0.8, sampler="sequential")
    assert verdicts(way, **settings) == ["same"] * 4


class Summed(Toy):
    def training_step(self, model, batch):
        return super().training_step(model, batch) * len(batch["id"])


def test_a_wrong_scale_shows_under_adam():
    row = rows(Summed, optimizer="adam")["one"]
    assert row.verdict == "DIFFERS" and "step 1" in row.detail and "gradient" in row.detail


class Noisy(Toy):
    def training_step(self, model, batch):
        return super().training_step(model, {**batch, "noise": torch.randn(len(batch["id"]))})


def test_random_numbers_leave_one_row_unchecked():
    assert verdicts(Noisy) == ["same", "same", "not checked", "same"]


class Normed(Net):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(VOCABULARY)

    def forward(self, batch):
        return self.norm(super().forward(batch).transpose(1, 2)).transpose(1, 2)


class WithBatchNorm(Toy):
    def build_model(self):
        return Normed()


class WithBoth(WithBatchNorm, Summed):
    pass


@pytest.mark.parametrize(("task", "verdict"), [(WithBatchNorm, "same"), (WithBoth, "DIFFERS")])
def test_batch_norm_hides_no_other_row(task, verdict):
    assert verdicts(task) == ["same", "same", verdict, "known limit", "same"]


class Unseeded(Toy):
    def training_step(self, model, batch):
        return super().training_step(model, batch) * (1 + random.SystemRandom().random())


def test_a_program_that_does_not_repeat_passes_no_row():
    assert verdicts(Unseeded) == ["DIFFERS", *["not checked"] * 3]


class Reports(Toy):
    def training_step(self, model, batch):
        assert self.checkpoints
        return super().training_step(model, batch)


def test_a_program_that_the_plain_loop_cannot_run_is_not_checked():
    assert verdicts(Reports) == ["same", "not checked", "not checked", "same"]


def test_the_plain_loop_starts_from_init_from():
    fit("cpu", 1, "first").ok()
    assert verdicts(Toy, init_from="first") == ["same"] * 4


@pytest.mark.slow
def test_a_refusal_is_a_row():
    output = check("def build_model(self): return Sparse()").ok().output
    assert output.count("  same") == 5 and output.count("refused: extra.weight has sparse") == 5
    assert "Every run" not in output


@pytest.mark.sweep
def test_a_crash_leaves_the_other_backends_their_rows():
    mistake = "def prepare_data(self): assert self.config.zero_stage != 2, 'planted'"
    outcome = check(mistake)
    assert outcome.codes == [1] and outcome.output.count("  same") == 11, outcome.output
    assert "FAILED" in outcome.output and "AssertionError: planted" in outcome.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("loss_weight = trainer.Trainer.loss_weight", ["step 1, parameter", "loss_weight"]),
        pytest.param(
            "def build_model(self): return Normed()",
            ["step 1, parameter", "Known limit: BatchNorm", "1 of 13 runs", "same weights"],
            marks=pytest.mark.sweep,
        ),
        pytest.param(
            "def build_dataset(self, split): return Unseeded(toy.make_samples(26))",
            ["run twice", "dataset or collator has an unseeded"],
            marks=pytest.mark.sweep,
        ),
        (
            "def eval_loop(self, _, all): return {'ids': sum(b['id'].sum() for b in all)}",
            ["DDP, 2 ranks, at step 3, eval/ids", "self.gather"],
        ),
    ],
    ids=["token mean", "batch norm", "unseeded", "no gather"],
)
def test_a_planted_mistake_is_caught(mistake, words):
    check(mistake).refused(*words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        "forecast",
        pytest.param("classify", marks=pytest.mark.sweep),
        pytest.param("pretrain", marks=pytest.mark.sweep),
        pytest.param("finetune", marks=pytest.mark.sweep),
    ],
)
def test_the_shipped_tasks_pass(task):
    flags = {
        "forecast": lambda: [],
        "classify": lambda: [f"--train_data={write_reviews()}"],
        "pretrain": lambda: [f"--train_data={write_text()}"],
        "finetune": lambda: [
            f"--train_data={write_sums(count=40)}",
            f"--pretrained_model={make_model('gpt2', 'gpt2')}",
            "--lora_rank=2",
        ],
    }
    outcome = shell(
        "sh", ROOT / "scripts/run_train_ddp.sh", "--mode", "check", "--task", task, *flags[task]()
    )
    assert outcome.ok().output.count("  same") == 12
