"""Any past step can be taken again, and each of its samples scored as a plain loop would."""

import copy
import csv
import json
import math
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import trainer
from harness import on_ranks, rows, run_script, series, with_marks
from tiny import files
from toy import FOUR, NOISY, Net, Toy, build, collate, fit, make_samples, mean_loss, plain_loop
from trainer.metrics.curves import spikes_among

IN_ORDER = dict(sampler="sequential", max_epochs=2)


def replay_here(backend, task, step, settings):
    try:
        build(backend, task, **{"output_dir": "run", **settings}).replay(step)
    except trainer.TrainerError as error:
        raise SystemExit(f"Error: {error}") from None


def replay(backend, ranks, step, task=Toy, **settings):
    return on_ranks(ranks, replay_here, backend, task, step, settings)


def samples_of(step, run="run"):
    with open(f"{run}/replay/step-{step}/samples.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def drift_of(step):
    return json.loads(Path(f"run/replay/step-{step}/replay.json").read_text())["drift"]


def scores_in_a_plain_loop(step, indices):
    models = []
    plain_loop(after_step=lambda model: models.append(copy.deepcopy(model)))
    model, samples, scores = models[step - 2], make_samples(26), {}
    for index in indices:
        model.zero_grad()
        (loss := mean_loss(model, collate([samples[index]]))).backward()
        gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        scores[index] = [loss.item(), gradient.norm().item()]
    return scores


def check_scores(step, expected):
    found = {int(s["index"]): [float(s["loss"]), float(s["grad_norm"])] for s in samples_of(step)}
    assert list(found) == sorted(expected, key=lambda index: -expected[index][0])
    for index, scores in expected.items():
        assert found[index] == pytest.approx(scores, rel=1e-4)


@pytest.mark.parametrize(
    ("backend", "ranks"), [*FOUR, pytest.param("zero2", 3, marks=pytest.mark.slow)]
)
def test_each_samples_scores_are_a_plain_loops_and_nothing_else_changes(backend, ranks):
    fit("cpu", 1, "run", micro_batch_size=3, log_every=4, **IN_ORDER).ok()
    before = files()
    output = replay(backend, ranks, 7).ok().output
    assert "step 6 takes 2 steps, from run/checkpoints/step-00000004" in output
    check_scores(7, scores_in_a_plain_loop(7, range(16, 24)))
    assert drift_of(7) < 1e-5 and "Checked against the logged rows" in output
    added = {name: content for name, content in files().items() if "replay/step-7" in str(name)}
    assert files() == before | added


def test_a_row_has_its_worst_step_also_across_a_resume():
    fit("cpu", 1, "each", **NOISY).ok()
    fit("ddp", 2, "run", log_every=5, stop_at_step=3, **NOISY).ok()
    fit("fsdp", 2, "run").ok()
    for name in ("loss", "grad_norm"):
        each = series("each", f"train/{name}")
        worst = [max(each[:5]), max(each[5:])]
        assert series("run", f"train/worst_{name}") == pytest.approx(worst, rel=1e-5)
        assert series("run", f"train/worst_{name}_step") == [each.index(w) + 1 for w in worst]


@pytest.mark.slow
def test_it_follows_a_run_that_was_resumed_with_other_settings_to_the_bit():
    settings = NOISY | dict(deterministic=True, keep_last=1, max_epochs=3)
    fit("cpu", 1, "run", stop_at_step=3, **settings).ok()
    fit("cpu", 1, "run", stop_at_step=6, learning_rate=0.03, max_epochs=4).ok()
    fit("cpu", 1, "run", dropout=0.1).ok()
    assert "exactly the same" in replay("fsdp", 2, 9).ok().output and drift_of(9) == 0
    exact = samples_of(9)
    assert "goes without it" in replay("zero2", 2, 9).ok().output and drift_of(9) < 1e-4
    assert [each["index"] for each in samples_of(9)] == [each["index"] for each in exact]

    replay("cpu", 1, 9, HasChanged).refused("does not come out as it was logged")
    assert "Warning: checked" in replay("cpu", 1, 9, HasChanged, deterministic=False).ok().output
    replay("cpu", 1, 9, HasOtherData).refused("train dataset has changed")
    replay("cpu", 1, 17).refused("ends at step 16")
    replay("cpu", 1, 1, output_dir="other").refused("not a run")
    assert not list(Path("run").glob(".partial*"))


class HasChanged(Toy):
    def training_step(self, model, batch):
        return 2 * mean_loss(model, batch)


class HasOtherData(Toy):
    def build_dataset(self, split):
        samples = super().build_dataset(split)
        if split == "train":
            samples.samples.reverse()
        return samples


class Stream(IterableDataset):
    def __iter__(self):
        return (sample | {"note": f"=sample {sample['id']}"} for sample in make_samples(26))


class Streams(Toy):
    def build_dataset(self, split):
        return Stream() if split == "train" else None


class Shards(Toy):
    def build_dataset(self, split):
        stream = trainer.ShardedStream(["all"], lambda shard: Stream())
        return stream if split == "train" else None


class HasItsOwnStep(Toy):
    def train_batch(self, step):
        step.backward(self.training_step)
        step.update()


@pytest.mark.parametrize("task", [Streams, Shards, HasItsOwnStep])
def test_streams_and_a_step_of_ones_own(task):
    fit("cpu", 1, "run", task, **IN_ORDER).ok()
    replay("fsdp", 2, 6, task).ok()
    check_scores(6, scores_in_a_plain_loop(6, range(8, 16)))
    assert drift_of(6) < 1e-5
    if task is not HasItsOwnStep:
        assert all(each["text"] == f"'=sample {each['index']}" for each in samples_of(6))


@dataclass
class Config(trainer.TrainConfig):
    is_joint: bool = False
    global_batch_size: int = 8
    max_epochs: int | None = 1
    sampler: str = "sequential"


class Planted(trainer.Trainer):
    """With BatchNorm, a sample without a target, and one that is NaN."""

    config_class = Config

    def build_dataset(self, split):
        inputs, labels = torch.randn(32, 3), [0, 1] * 16
        inputs[19, 0], labels[21] = math.nan, -100
        return list(zip(inputs, labels, strict=True)) if split == "train" else None

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    def training_step(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


PROGRAM = "from replay.test_replay import Planted\nPlanted.main()"


def test_a_dropped_steps_message_has_the_command_that_finds_its_sample():
    Path("mine.py").write_text(PROGRAM)
    mine = Path("mine.py").resolve()
    output = run_script(mine, "--output_dir=run", "--learning_rate=0.1", ranks=2).ok().output
    assert rows("run", "train/loss")[0]["train/last_dropped_step"] == 3
    command = shlex.split(output.partition("To see its samples: ")[2].partition("\n")[0])
    run_script(mine, *command[2:]).ok()
    found = samples_of(3)
    assert (found[0]["index"], found[0]["loss"]) == ("19", "nan") and drift_of(3) < 1e-5
    assert (found[-1]["index"], found[-1]["loss"]) == ("21", "")


class Joint(Planted):
    def train_batch(self, step):
        step.backward_joint(lambda model, b: {"z": model(b[0])}, lambda model, o: o["z"].std())
        step.update()


def test_a_loss_of_the_whole_batch_leaves_the_samples_without_scores():
    fit("cpu", 1, "run", Joint).ok()
    assert "no sample has its own" in replay("cpu", 1, 2, Joint).ok().output
    assert [(each["index"], each["loss"]) for each in samples_of(2)] == [
        (str(index), "") for index in range(8, 16)
    ]


@pytest.mark.parametrize(
    "task", with_marks(["pretrain", "finetune", "classify", "preference"], slow=["preference"])
)
def test_a_task_shows_its_texts(task):
    from tiny_models import make_model, write_records, write_reviews, write_sums, write_text

    model = f"--pretrained_model={make_model('llama', 'base')}"
    pairs = [{"prompt": f"{n}+1", "chosen": f"#### {n + 1}", "rejected": "no"} for n in range(12)]
    flags, word = {
        "pretrain": ([f"--train_data={write_text()}", "--width=16", "--context=32"], "dog"),
        "finetune": ([model, f"--train_data={write_sums()}", "--lora_rank=2"], "####"),
        "classify": ([f"--train_data={write_reviews()}"], "film"),
        "preference": ([model, f"--train_data={write_records('pairs.jsonl', pairs)}"], "####"),
    }[task]
    short = ["--max_steps=3", "--global_batch_size=4", "--output_dir=run"]
    run_script("cpu_train.py", f"--task={task}", *flags, *short).ok()
    run_script("fsdp_train.py", "--mode=replay", "--replay_step=2", short[-1], ranks=2).ok()
    assert any(word in each["text"] for each in samples_of(2)) and drift_of(2) < 1e-4


@pytest.mark.quick
def test_a_spike_is_marked_and_a_falling_noisy_curve_is_not():
    noise = torch.randn(40, generator=torch.Generator().manual_seed(0)).tolist()
    curve = [(50 * n + 1, 2 + 2 / (n + 1) + 0.02 * noise[n]) for n in range(40)]
    assert spikes_among(curve) == []
    curve[20], curve[22] = (1030, 2.6), (1111, 3.0)
    assert spikes_among(curve) == [curve[20], curve[22]]
    steep = [(10 * n + 1, 5 - 0.1 * n + 0.01 * noise[n] + 0.4 * (n == 9)) for n in range(40)]
    assert spikes_among(steep) == [steep[9]]


@pytest.mark.slow
def test_a_run_in_a_store_is_replayed_and_branched(bucket):
    url = f"{bucket.url}/run"
    fit("cpu", 1, url, **IN_ORDER).ok()
    replay("ddp", 2, 7, output_dir=url).ok()
    fit("ddp", 2, f"{bucket.url}/branch", resume_from=url, rewind_to=6).ok()
    copied = bucket.copy()
    assert len(samples_of(7, copied / "run")) == 8 and not list(copied.glob("*/.[pr]*"))
    parents, own = (series(copied / run, "train/loss") for run in ("run", "branch"))
    assert own == pytest.approx(parents, rel=1e-5)


class ShrinksItsWeights(Toy):
    def train_batch(self, step):
        step.backward(self.training_step)
        step.update()
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.mul_(0.9)


def test_a_steps_own_writes_to_the_weights_do_not_reach_the_scores():
    fit("cpu", 1, "run", ShrinksItsWeights, **IN_ORDER).ok()
    replay("fsdp", 2, 1, ShrinksItsWeights).ok()
    assert drift_of(1) < 1e-5
    torch.manual_seed(0)
    model, samples = Net(), make_samples(26)
    for sample in samples_of(1):
        expected = mean_loss(model, collate([samples[int(sample["index"])]])).item()
        assert float(sample["loss"]) == pytest.approx(expected, rel=1e-5)
