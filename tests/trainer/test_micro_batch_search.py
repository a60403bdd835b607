"""`--micro_batch_size auto`, under a real limit on each rank's memory."""

import resource
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import trainer
from harness import difference, on_ranks, run_script, series
from toy import NOISY, Toy, call, fit
from trainer.micro_batch_search import largest_that_fits

MB = 2**20


def stored_size(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())["micro_batch_size"]


@pytest.mark.quick
@pytest.mark.parametrize("need", [lambda n: 300 + 7 * n, lambda n: 300 + n + n * n / 9])
def test_the_search_ends_near_the_limit_and_never_passes_it(need):
    for room in range(310, 3000, 37):
        tried = []
        measure = lambda n, tried=tried: tried.append(n) or need(n)  # noqa: E731
        size = largest_that_fits(measure, room, 300, 1, 10**4, lambda own: own)
        assert need(max(tried)) <= room < need(size + 2) and len(tried) < 20


@dataclass
class HungryConfig(trainer.TrainConfig):
    cap: int = 0
    global_batch_size: int = 64
    micro_batch_size: int | None = 2
    optimizer: str = "sgd"
    max_steps: int | None = 2


class Hungry(trainer.Trainer):
    """A sample takes 40 MB in the second block. Rank 1 has half as much room as rank 0."""

    config_class = HungryConfig

    def build_model(self):
        blocks = [nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2)) for _ in range(2)]
        blocks[1][0].register_forward_hook(
            lambda _, __, x: x * torch.empty(len(x), 10 * MB)[:, :4].fill_(1)
        )
        return nn.Sequential(*blocks)

    def build_dataset(self, split):
        return list(torch.randn(128, 4)) if split == "train" else None

    def build_callbacks(self):
        if self.config.cap:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            limit = used + self.config.cap * MB // (1 + self.world.rank)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        return []

    def training_step(self, model, batch):
        return model(batch).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), ("ddp", 2), ("fsdp", 2), ("zero3", 2)])
def test_it_finds_a_size_near_the_tightest_ranks_limit(backend, ranks):
    cap = 1200 * ranks
    fit(backend, ranks, "run", Hungry, cap=cap, micro_batch_size="auto").ok()
    assert 18 <= stored_size("run") < 1200 / 40
    fit("cpu", 1, "given", Hungry, micro_batch_size=stored_size("run")).ok()
    assert difference("run", "given") < 1e-6
    if ranks == 1:
        outcome = fit(backend, ranks, "more", Hungry, cap=cap, micro_batch_size=31)
        assert "allocate memory" in outcome.output


class WithBatchNorm(Toy):
    def build_model(self):
        model = super().build_model()
        model.statistics = nn.BatchNorm1d(1)
        return model

    def training_step(self, model, batch):
        print("size", len(batch["id"]), "in step", self.step)
        extra = model.statistics(batch["noise"][:, None]).square().mean()
        return super().training_step(model, batch) + extra


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), ("fsdp", 2), ("zero2", 2)])
def test_the_search_leaves_no_trace_and_its_size_is_kept(backend, ranks):
    settings = dict(NOISY, samples=24, micro_batch_size="auto", per_micro_batch_loss=True)
    first = fit(backend, ranks, "run", WithBatchNorm, stop_at_step=2, **settings).ok()
    assert "size 2 in step 0" in first.output and stored_size("run") == 8 // ranks
    assert "Micro-batches of" not in fit(backend, ranks, "run", WithBatchNorm, **settings).output
    settings["micro_batch_size"] = 8 // ranks
    fit(backend, ranks, "given", WithBatchNorm, **settings).ok()
    assert difference("run", "given") == 0
    assert series("run", "train/loss") == series("given", "train/loss")


@pytest.mark.slow
def test_the_flag_works_with_a_config_that_declares_a_number():
    flags = ["--micro_batch_size", "auto", "--output_dir", "run", "--max_steps", "1"]
    run_script("ddp_train.py", *flags).ok()
    assert stored_size("run") == 64
    run_script("ddp_train.py", *flags, "--mode", "eval").ok()


class Writes(Toy):
    def training_step(self, model, batch):
        model.embed.weight.data.clamp_(-1, 1)
        return super().training_step(model, batch)


class OwnStep(Toy):
    def train_batch(self, step):
        super().train_batch(step)


@pytest.mark.parametrize(
    ("task", "settings", "words"),
    [
        (Writes, {}, "writes to the weights"),
        (OwnStep, {}, "train_batch"),
        (Toy, {"deterministic": True}, "--deterministic"),
    ],
)
def test_what_cannot_be_tried_is_refused(task, settings, words):
    outcome = on_ranks(1, call, "fit", "cpu", task, micro_batch_size="auto", **settings)
    outcome.refused(words, "Give a number")
