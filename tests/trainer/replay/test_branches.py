"""A branch goes on from any step of its parent, and `samestep compare` shows where they part."""

import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from harness import ROOT, difference, series, shell
from replay.test_replay import IN_ORDER, Shards, Streams, drift_of, replay
from tiny import files
from toy import NOISY, Toy, build, fit, make_samples, mean_loss, plain_loop
from trainer import TrainerError


@pytest.mark.parametrize(
    ("backend", "ranks", "step"), [("cpu", 1, 0), ("fsdp", 2, 3), ("ddp", 2, 8)]
)
def test_a_branch_without_a_change_ends_as_its_parent_did(backend, ranks, step):
    fit("cpu", 1, "parent", **NOISY | {"max_epochs": 3}).ok()
    before = files("parent")
    branch = dict(resume_from="parent", rewind_to=step)
    fit(backend, ranks, "run", stop_at_step=step + 1, **branch).ok()
    fit("cpu", 1, "run", **branch).ok()
    assert difference("parent", "run") < 1e-5 and files("parent") == before
    for name in ("train/loss", "train/lr", "eval/loss"):
        assert series("run", name) == pytest.approx(series("parent", name), rel=1e-5)
    assert not Path("run/.rewound").exists()
    if step:
        fit("cpu", 1, "run", resume_from="parent", rewind_to=1).refused("did not begin with")


@pytest.mark.parametrize("task", [Toy, Streams, Shards])
def test_skipped_steps_are_left_out_as_in_a_plain_loop_and_are_stored(task):
    fit("cpu", 1, "parent", task, **IN_ORDER).ok()
    branch = dict(resume_from="parent", rewind_to=2, skip_steps=[3, 4, 7])
    fit("ddp", 2, "run", task, stop_at_step=5, max_bad_steps=1, **branch).ok()
    fit("cpu", 1, "run", task, keep_last=1).ok()
    assert difference("run", plain_loop(skip=(3, 4, 7))[0]) < 1e-5
    replay("cpu", 1, 6, task).ok()
    assert drift_of(6) < 1e-5


def test_what_a_branch_cannot_do_is_refused():
    fit("cpu", 1, "parent", **IN_ORDER).ok()
    for settings, cause in [
        (dict(skip_steps=[3]), "--rewind_to 2"),
        (dict(rewind_to=3, skip_steps=[3]), "--rewind_to 2"),
        (dict(rewind_to=9), "ends at step 8"),
        (dict(rewind_to=4, seed=1), "--new_data"),
        (dict(rewind_to=4, samples=30), "--new_data"),
    ]:
        fit("cpu", 1, "run", resume_from="parent", **settings).refused(cause)
    fit("cpu", 1, "parent", resume_from="parent", rewind_to=3).refused("new --output_dir")
    fit("cpu", 1, "parent", new_data=True).refused("--resume_from")


class NotesItsBatches(Toy):
    def build_dataset(self, split):
        samples = super().build_dataset(split)
        if self.config.train_data == "mended":
            samples[-1] = make_samples(26, seed=5)[-1]
        return samples

    def training_step(self, model, batch):
        if not self.is_padding and ".rewound" not in str(self.output_dir):
            with open(self.output_dir / "batches.txt", "a") as file:
                print(*batch["id"][[0, -1]].tolist(), sep="-", file=file)
        return super().training_step(model, batch)


@pytest.mark.parametrize(
    ("change", "batches"),
    [
        (dict(train_data="mended"), "16-23 24-25"),
        (dict(global_batch_size=4), "16-19 20-23 24-25"),
        (dict(samples=20), "0-7 8-15 16-19"),
    ],
)
def test_new_data_goes_on_where_the_order_still_holds(change, batches):
    settings = dict(scheduler="linear", keep_last=1, **IN_ORDER)
    fit("cpu", 1, "parent", NotesItsBatches, **settings).ok()
    branch = dict(resume_from="parent", rewind_to=6, new_data=True, **change)
    fit("cpu", 1, "run", NotesItsBatches, stop_at_step=7, **branch).ok()
    fit("cpu", 1, "run", NotesItsBatches, **branch).ok()
    assert Path("run/batches.txt").read_text().split() == batches.split()
    total = 6 + len(batches.split())
    assert series("run", "train/lr")[-1] == pytest.approx(0.1 / total)
    assert "exactly the same" in replay("cpu", 1, 8, NotesItsBatches).ok().output
    fit("cpu", 1, "run", NotesItsBatches, max_epochs=3, **branch | {"seed": 3}).refused("seed was")


@pytest.mark.slow
def test_compare_names_the_setting_the_step_and_the_tensors():
    fit("cpu", 1, "a", **IN_ORDER).ok()
    fit("cpu", 1, "b", resume_from="a", rewind_to=3, learning_rate=0.2).ok()

    def compare(*runs):
        return shell(sys.executable, "-m", "trainer", "compare", *runs, PYTHONPATH=ROOT)

    output = compare("a", "b").ok().output
    assert "learning_rate: 0.1 in A, 0.2 in B, from step 4" in output
    assert "They part at step 4. At step 3 they agree." in output
    assert "At step 8, these differ most" in output and "blocks.0.linear.bias" in output
    assert "frozen" not in output and Image.open("compare.png").size[0] >= 800
    compare("a", "nothing").refused("no run in nothing")


class Scaled(Toy):
    scale = 1.0

    def training_step(self, model, batch):
        return mean_loss(model, batch) * self.scale


def fit_scaled(scale, **settings):
    trainer = build("cpu", Scaled, **settings)
    trainer.scale = scale
    return trainer.fit()


def test_a_rebuild_keeps_what_is_on_the_trainer_and_refuses_other_weights():
    fit_scaled(3.0, output_dir="parent", keep_last=1, log_every=8, **IN_ORDER)
    branch = dict(resume_from="parent", rewind_to=3)
    with pytest.raises(TrainerError, match="not the weights that the run had"):
        fit_scaled(1.0, output_dir="run", **branch)
    with pytest.raises(TrainerError, match="A branch was being prepared"):
        fit_scaled(3.0, output_dir="run")
    fit_scaled(3.0, output_dir="run", **branch)
    assert difference("parent", "run") == 0


def test_initial_weights_that_have_changed_are_not_taken_for_the_runs():
    fit("cpu", 1, "first", max_steps=2, keep_last=1).ok()
    fit("cpu", 1, "run", init_from="first", keep_last=1).ok()
    shutil.copytree("first", "copy")
    fit("cpu", 1, "first", max_steps=4).ok()
    replay("cpu", 1, 2).refused("step-00000002, which are gone")
    assert "exactly the same" in replay("cpu", 1, 2, init_from="copy").ok().output


def test_a_branch_neither_takes_over_another_run_nor_ignores_its_flags():
    fit("cpu", 1, "parent", skip_steps=[7], **IN_ORDER).ok()
    fit("cpu", 1, "other", max_steps=2).ok()
    fit("cpu", 1, "other", resume_from="parent", rewind_to=0).refused("already holds a run")
    fit("cpu", 1, "run", resume_from="parent", new_data=True, seed=1).refused("train on nothing")
    output = fit("cpu", 1, "run", resume_from="parent", rewind_to=4, skip_steps=[9]).ok().output
    assert "7 will be trained on" in output and "ends at step 8" in output
