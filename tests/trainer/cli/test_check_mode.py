"""`--mode check` passes sound trainers and catches planted mistakes."""

import os
import random
import sys
from pathlib import Path

import pytest
import torch

import own_steps
import trainer
from harness import ROOT, on_ranks, shell
from programs.wide.choices import parse
from programs.wide.program import as_a_trainer
from tiny_models import make_model, write_reviews, write_sums, write_text
from toy import VOCABULARY, Augmented, Net, Toy, build, collate, fit, make_samples
from trainer.cli.check.record import Record
from trainer.cli.check.runs import DETERMINISTIC_RUNS, Runs
from trainer.cli.check.settings import UNCHECKED_SETTINGS, syncs_batch_norm
from trainer.cli.check.verdicts import compare_runs
from trainer.metrics.loggers import LOGGERS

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
    made = build("cpu", task, **settings)
    Runs(made, Path.cwd()).in_one_process()
    return compare_runs(Path.cwd(), {}, syncs_batch_norm(made.config))


def rows(task, **settings):
    return on_ranks(1, rows_in_one_process, task, settings).ok().results[0]


def verdicts(task, **settings):
    return [row.verdict for row in rows(task, **settings).values()]


@pytest.mark.slow
def test_a_sound_trainer_passes_and_no_folder_is_written():
    flags = ["--dropout=0.2", "--augment", "--optimizer=adamw", "--precision=bf16"]
    output = check("pass", *flags).ok().output
    assert output.count("  same") == 11 and "ZeRO-3, 2 ranks" in output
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
    assert [row.verdict for row in found.values()] == ["same"] * 3, found
    assert max(gap.size for gap in found["micro-batches"].gaps if gap.name == "shift") > 1e-3
    weights = Record.load(Path.cwd(), "whole").tensors
    assert weights[3, "embed.weight", "weight"].max() == 1


@pytest.mark.parametrize("way", [own_steps.SimultaneousGan, own_steps.JointForOneOptimizer])
def test_several_optimizers_and_joint_losses_are_checked(way):
    settings = dict(global_batch_size=7, max_grad_norm=0.8, sampler="sequential")
    assert verdicts(way, **settings) == ["same"] * 3


class Summed(Toy):
    def training_step(self, model, batch):
        return super().training_step(model, batch) * len(batch["id"])


def test_a_wrong_scale_shows_under_adam():
    row = rows(Summed, optimizer="adam")["micro-batches"]
    assert row.verdict == "DIFFERS" and "step 1" in row.detail and "gradient" in row.detail


class Noisy(Toy):
    def training_step(self, model, batch):
        return super().training_step(model, {**batch, "noise": torch.randn(len(batch["id"]))})


def test_random_numbers_leave_one_row_unchecked():
    assert verdicts(Noisy) == ["same", "not checked", "same"]
    assert draws() == {"the model or its loss"}


def draws():
    return Record.load(Path.cwd(), "whole").draws


class NoisyInOwnStep(Noisy):
    def train_batch(self, step):
        step.with_samples(make_samples(12)).backward(self.training_step)
        assert step.update() and step.updated


class NoisyCollator(Toy):
    def build_collator(self):
        return lambda samples: collate([{**each, "noise": random.random()} for each in samples])


class NoisyEvaluation(Toy):
    def eval_loop(self, model, batches):
        assert len(batches) in (1, 2)
        noisy = [{**batch, "noise": torch.randn(len(batch["id"]))} for batch in list(batches)]
        return super().eval_loop(model, noisy)


class SummedWithNoisyEvaluation(NoisyEvaluation, Summed):
    pass


class Harder(trainer.Callback):
    def on_step_end(self, trainer, updated):
        dataset = trainer.train_fetcher.dataset
        dataset.samples = make_samples(len(dataset.samples), seed=trainer.step)

    def on_start(self, trainer):
        self.on_step_end(trainer, False)


class ChangedDataset(Toy):
    def build_callbacks(self):
        return [Harder()]

    def build_dataset(self, split):
        return Augmented(make_samples(26)) if split == "train" else None


@pytest.mark.parametrize(
    ("task", "part", "verdict"),
    [
        (NoisyInOwnStep, "the model or its loss", "not checked"),
        (NoisyCollator, "the collator", "not checked"),
        (NoisyEvaluation, "the evaluation", "not checked"),
        (SummedWithNoisyEvaluation, "the evaluation", "DIFFERS"),
        (ChangedDataset, "the dataset", "same"),
    ],
)
def test_the_part_that_draws_random_numbers_is_known(task, part, verdict):
    assert verdicts(task) == ["same", verdict, "same"]
    assert draws() == {part}


class TokenMeanInLargeBatches(Toy):
    loss_weight = trainer.Trainer.loss_weight

    def build_sampler(self, dataset):
        return [list(range(start, start + 6)) for start in (0, 6, 12)]


def test_a_batch_larger_than_the_flag_is_not_split_in_the_reference():
    row = rows(TokenMeanInLargeBatches, global_batch_size=1)["micro-batches"]
    assert row.verdict == "DIFFERS" and "loss_weight" in row.cause
    assert len(Record.load(Path.cwd(), "whole").batch_hashes) == 3


class CountsSteps(Toy):
    steps = 0

    def train_batch(self, step):
        self.steps += 1
        step.backward(lambda model, batch: self.training_step(model, batch) / self.steps)
        step.update()


def test_state_that_is_not_saved_shows_in_the_resume():
    row = rows(CountsSteps, overwrite=True)["stop and resume"]
    assert row.verdict == "DIFFERS" and "task_state" in row.cause


class WithLogger(Toy):
    def build_loggers(self):
        raise AssertionError("check mode built the user's loggers")


def test_the_runs_use_no_logger_and_leave_the_config_and_the_loggers_as_they_were():
    loggers = dict(LOGGERS)
    users_trainer = build("cpu", WithLogger, loggers=["tensorboard"])
    settings = dict(vars(users_trainer.config))
    Runs(users_trainer, Path.cwd()).in_one_process()
    assert vars(users_trainer.config) == settings and loggers == LOGGERS
    assert not list(Path().rglob("curves.png")) and not list(Path().rglob("*tfevents*"))


def test_the_page_lists_every_unchecked_flag():
    page = (ROOT / "docs/same-step.md").read_text().partition("### What is not checked")[2]
    page = page.partition("\n## ")[0]
    assert [name for name in UNCHECKED_SETTINGS if f"`--{name}`" not in page] == []


class WideHead(Net):
    """torch and DeepSpeed add up the gradient of this bias in different orders."""

    def __init__(self):
        super().__init__()
        self.wide = torch.nn.Linear(VOCABULARY, 37)

    def forward(self, batch):
        return self.wide(super().forward(batch))


class WithWideHead(Toy):
    def build_model(self):
        return WideHead()


def deterministic_runs_after_zero3():
    linear = torch.nn.functional.linear
    Runs(build("cpu", WithWideHead), Path.cwd()).on_two_ranks(["zero3", *DETERMINISTIC_RUNS])
    return torch.nn.functional.linear is linear


def test_zero3_leaves_nothing_behind_that_changes_the_bits_of_later_runs():
    """DeepSpeed replaces `F.linear` in the whole process. Only some CPUs then give other bits."""
    rows(WithWideHead)
    has_torchs_linear = on_ranks(2, deterministic_runs_after_zero3).ok().results
    found = compare_runs(Path.cwd(), {"zero3": "ZeRO-3"}, syncs_batch_norm=False)
    assert [row.verdict for row in found.values()] == ["same"] * 6
    assert has_torchs_linear == [True, True]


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
    assert verdicts(task, micro_batch_size=4) == ["same", verdict, "known limit", "same"]


def wide_rows(program):
    made = as_a_trainer(parse(program), "cpu")
    if "RANK" in os.environ:
        Runs(made, Path.cwd()).on_two_ranks(["ddp", *DETERMINISTIC_RUNS])
    else:
        Runs(made, Path.cwd()).in_one_process()
    return syncs_batch_norm(made.config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "title", "cause"),
    [
        ("loss=class_weights norm=batch noise=dropout optimizer=schedule_free", None, None),
        ("sampler=distributed", "DDP, 2 ranks", "DistributedSampler"),
        ("data=stream_by_rank", "DDP, 2 ranks", "split by rank"),
        ("collator=drops_rows", "micro-batches", "rows that the collator keeps"),
        ("loss=in_batch_negatives", "micro-batches", "backward_joint"),
    ],
)
def test_each_fault_of_the_audits_is_found_under_its_cause(program, title, cause):
    syncs = on_ranks(1, wide_rows, program).ok().results[0]
    on_ranks(2, wide_rows, program).ok()
    found = compare_runs(Path.cwd(), {"ddp": "DDP"}, syncs)
    faults = [name for name, row in found.items() if row.cause]
    if title is None:
        assert not faults and found["DDP, 2 ranks"].verdict == "same", found
    else:
        assert faults[0] == title and cause in found[title].cause, found


def test_a_loss_that_is_declared_to_depend_on_the_split_is_no_fault():
    row = rows(Summed, per_micro_batch_loss=True)["micro-batches"]
    assert row.verdict == "known limit" and not row.cause


class Unseeded(Toy):
    def training_step(self, model, batch):
        return super().training_step(model, batch) * (1 + random.SystemRandom().random())


def test_a_program_that_does_not_repeat_passes_no_row():
    assert verdicts(Unseeded) == ["DIFFERS", "not checked", "not checked"]


class OnlySmallBatches(Toy):
    def training_step(self, model, batch):
        if len(batch["id"]) > 4:
            raise MemoryError("too large")
        return super().training_step(model, batch)


def test_a_program_that_fails_on_whole_batches_is_not_checked():
    found = rows(OnlySmallBatches)
    assert [row.verdict for row in found.values()] == ["same", "not checked", "same"]
    assert "MemoryError: too large" in found["micro-batches"].detail


def test_every_run_starts_from_init_from():
    fit("cpu", 1, "first").ok()
    assert verdicts(Toy, init_from="first") == ["same"] * 3


@pytest.mark.slow
def test_a_refusal_is_a_row():
    output = check("def build_model(self): return Sparse()").ok().output
    assert output.count("  same") == 4 and output.count("refused: extra.weight has sparse") == 5
    assert "Every run" not in output


@pytest.mark.sweep
def test_a_crash_leaves_the_other_backends_their_rows():
    mistake = "def prepare_data(self): assert self.config.zero_stage != 2, 'planted'"
    outcome = check(mistake)
    assert outcome.codes == [1] and outcome.output.count("  same") == 10, outcome.output
    assert "FAILED" in outcome.output and "AssertionError: planted" in outcome.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("loss_weight = trainer.Trainer.loss_weight", ["step 1, parameter", "loss_weight"]),
        pytest.param(
            "def build_model(self): return Normed()",
            ["step 1, parameter", "Known limit: BatchNorm", "1 of 12 runs", "same weights"],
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
    check(mistake, "--micro_batch_size=4").refused(*words)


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
    assert outcome.ok().output.count("  same") == 11
