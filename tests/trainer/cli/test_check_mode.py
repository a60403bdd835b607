"""`--mode check` passes sound trainers and catches planted mistakes."""

import sys
from pathlib import Path

import pytest

from harness import ROOT, shell
from tiny_models import make_model, write_reviews, write_sums, write_text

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

class Mine(toy.Toy, trainer.FSDPTrainer):
    {mistake}

Mine.main()
"""


def check(mistake, *flags):
    Path("mine.py").write_text(
        PROGRAM.format(paths=[str(ROOT), str(ROOT / "tests")], mistake=mistake)
    )
    return shell(sys.executable, "mine.py", "--mode=check", "--output_dir=real", *flags)


def test_a_sound_trainer_passes_and_no_folder_is_written():
    output = check("pass", "--dropout=0.2", "--augment", "--optimizer=adamw").ok().output
    assert output.count("  same") == 9 and "ZeRO-3, 2 ranks" in output
    assert not Path("real").exists() and not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("loss_weight = trainer.Trainer.loss_weight", ["step 1, parameter", "loss_weight"]),
        ("def build_model(self): return Normed()", ["step 1, parameter", "BatchNorm"]),
        (
            "def build_dataset(self, split): return Unseeded(toy.make_samples(26))",
            ["run twice", "dataset or collator has an unseeded"],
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
@pytest.mark.parametrize("task", ["forecast", "classify", "pretrain", "finetune"])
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
    assert outcome.ok().output.count("  same") == 9
