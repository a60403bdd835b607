"""A result is of the weights that it names, and nothing is deleted on a guess."""

import errno
import json
import os
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open

import toy
import trainer
from harness import difference, saved_steps, series, weights
from tiny import Config, Tiny, command, files, launch, terminate
from trainer import TrainerError, setting
from trainer.checkpoint import tensors
from trainer.checkpoint.manifest import described
from trainer.data.sample_summary import changed_fields, summarize
from trainer.errors import Interrupted

WORST = dict(monitor="eval/loss", monitor_mode="max", max_epochs=3)
"""The best step is then the first that is evaluated."""


def read_json(path):
    return json.loads(Path(path).read_text())


def step_of_the_file(folder="run"):
    with safe_open(f"{folder}/model.safetensors", "pt") as file:
        return int(file.metadata()["step"])


# Deleting


def test_checkpoints_without_manifests_stay_in_a_store_as_on_a_disk():
    store, url = fsspec.filesystem("memory"), "memory://unfinished/copy"
    launch("fit", url, max_epochs=9, stop_at_step=6)
    store.rm(store.glob(f"{url}/checkpoints/*/manifest.json"))
    before = store.find(f"{url}/checkpoints")
    with pytest.raises(TrainerError, match="Every checkpoint.*manifest.json is missing"):
        launch("fit", url, max_epochs=9)
    assert store.find(f"{url}/checkpoints") == before


def test_overwritten_runs_wait_until_the_new_one_is_complete(capsys):
    first = launch()["eval/loss"]
    for alpha in (2, 3):
        with pytest.raises(Interrupted):
            launch(overwrite=True, alpha=alpha, when={"step 1": terminate})
    assert "kept in run/.replaced, run/.replaced-2 until" in capsys.readouterr().out
    assert launch("evaluate", "run/.replaced")["eval/loss"] == first
    launch()
    assert not list(Path("run").glob(".replaced*"))


def test_a_misspelt_monitor_leaves_the_old_run_in_a_store():
    store, url = fsspec.filesystem("memory"), "memory://misspelt/run"
    launch("fit", url)
    before = store.cat(store.find(url))
    with pytest.raises(TrainerError, match="eval/los is not logged"):
        launch("fit", url, overwrite=True, monitor="eval/los", monitor_mode="min")
    assert store.cat(store.find(url)) == before


def test_a_store_that_release_1_1_left_in_a_second_save_opens():
    store, url = fsspec.filesystem("memory"), "memory://killed/run"
    expected = launch("fit", url)["eval/loss"]
    folder = f"{url}/checkpoints/step-00000003"
    state = store.cat(f"{folder}/state.json")
    store.pipe(f"{folder}/.earlier-{described(state)['sha256']}", state)
    store.pipe(f"{folder}/state.json", b"of the second save")
    assert launch("evaluate", url)["eval/loss"] == expected
    assert not store.glob(f"{folder}/.earlier-*")


class ExportsByStep(Tiny):
    def export(self, weights, folder):
        (folder / f"only-{self.step}.bin").write_text("")
        (folder / "same.json").write_text("{}")
        for name in ("README.md", "config.json"):
            (folder / name).write_text(str(self.step))


def test_a_new_export_replaces_only_what_the_last_one_wrote():
    launch(task=ExportsByStep)
    edited = ["README.md", "config.json", "same.json", "model.gguf", ".git/HEAD"]
    Path("run/export/.git").mkdir()
    for name in edited:
        Path("run/export", name).write_text("mine")
    launch(task=ExportsByStep, max_epochs=2)
    found = {
        str(path.relative_to("run/export")): text for path, text in files("run/export").items()
    }
    assert json.loads(found.pop("samestep.json"))["step"] == 6
    assert found == {
        **dict.fromkeys([*edited, "config.json.earlier"], b"mine"),
        "config.json": b"6",
        "only-6.bin": b"",
    }


def test_overwriting_a_run_spares_the_edits_in_its_export():
    launch(task=ExportsByStep)
    Path("run/export/config.json").write_text("mine")
    launch(task=ExportsByStep, overwrite=True, max_epochs=2)
    assert Path("run/export/config.json.earlier").read_text() == "mine"
    assert not Path("run/export/only-3.bin").exists()


def test_an_edit_in_a_stores_export_during_the_run_is_kept():
    store, url = fsspec.filesystem("memory"), "memory://edited/run"
    edit = {"step 2": lambda: store.pipe(f"{url}/export/config.json", b"mine")}
    launch("fit", url, edit, ExportsByStep)
    assert store.cat(f"{url}/export/config.json.earlier") == b"mine"


def test_an_evaluation_of_other_data_loses_no_earlier_score():
    launch()
    scores = [launch("evaluate", eval_data=data)["eval/loss"] for data in (None, "other")]
    kept = map(json.loads, Path("run/evaluations.jsonl").read_text().splitlines())
    assert [(row["eval_data"], row["eval/loss"]) for row in kept] == [
        *zip((None, "other"), scores, strict=True)
    ]


# One result


def test_every_file_of_a_run_is_of_its_one_result():
    launch(**WORST)
    for choice, step in (({}, 3), ({"use_best": False}, 9), ({}, 9), ({"use_best": True}, 3)):
        launch(**choice)
        loss = launch("evaluate")["eval/loss"]
        assert loss == series("run", "eval/loss")[step // 3 - 1]
        assert loss == launch("evaluate", "other", init_from="run/model.safetensors")["eval/loss"]
        launch("predict")
        names = ("eval.json", "predictions.json", "export/samestep.json")
        assert {step_of_the_file(), *(read_json(f"run/{n}")["step"] for n in names)} == {step}
    assert read_json("other/eval.json")["weights"] == "run/model.safetensors"


def test_a_finished_run_that_is_given_use_ema_is_scored_with_it():
    result = launch(ema_decay=0.9, max_epochs=3)
    launch(use_ema=True)
    assert launch("evaluate")["eval/loss"] == result["eval/ema/loss"] != result["eval/loss"]


def test_final_weights_follow_a_last_step_that_had_to_be_trained_again():
    launch(max_epochs=2)
    before = weights("run")
    Path("run/checkpoints/step-00000006/state.json").write_text("")
    launch(learning_rate=0.01)
    assert difference("run", before) > 0


def test_a_monitor_of_unknown_direction_is_refused():
    with pytest.raises(TrainerError, match="eval/harvest.*--monitor_mode"):
        launch(monitor="eval/harvest")
    with pytest.raises(TrainerError, match="EarlyStopping's mode"):
        trainer.EarlyStopping("eval/harvest", 3)
    assert trainer.EarlyStopping("eval/accuracy", 3).mode == "max"


def test_the_moving_average_warms_up_and_goes_on_across_a_resume():
    steps = []
    toy.plain_loop(after_step=lambda model: steps.append(model.temperature.item()))
    average = 0.3
    for updates, value in enumerate(steps):
        decay = min(0.3, (1 + updates) / (10 + updates))
        average = decay * average + (1 - decay) * value
    settings = dict(sampler="sequential", max_epochs=2, ema_decay=0.3, use_ema=True)
    for stop in (2, None):
        toy.call("fit", "cpu", output_dir="run", stop_at_step=stop, **settings)
    assert weights("run")["temperature"].item() == pytest.approx(average, abs=1e-6)


class ZeroesAtTheEnd(trainer.Callback):
    def on_end(self, trainer):
        trainer.model.rare.weight.data.zero_()


class WritesTooLate(toy.Toy):
    def build_callbacks(self):
        return [ZeroesAtTheEnd()]


@pytest.mark.parametrize(("backend", "ranks"), toy.FOUR)
def test_a_write_in_on_end_is_refused(backend, ranks):
    toy.fit(backend, ranks, "run", WritesTooLate).refused("on_end changed rare.weight")


def test_a_parameter_that_on_end_replaces_is_refused():
    class Replaces(trainer.Callback):
        def on_end(self, trainer):
            trainer.model.bias = torch.nn.Parameter(torch.zeros(1))

    with pytest.raises(TrainerError, match="on_end changed bias"):
        launch(task=type("Task", (Tiny,), {"build_callbacks": lambda self: [Replaces()]}))


# What the weights mean


@dataclass
class WithShape(Config):
    heads: int = setting(1, describes_weights=True)
    slope: float = 0.1
    micro_batch_size: int | None = 4


class Shaped(Tiny):
    config_class = WithShape

    def build_model(self):
        return torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.LeakyReLU(self.config.slope))


def test_training_from_weights_takes_or_asks_for_the_settings_that_they_need(capsys):
    launch("fit", "first", task=Shaped, heads=2, slope=0.5, alpha=2, learning_rate=0.2)
    with pytest.raises(TrainerError, match="trained with slope 0.5.*Give --slope"):
        launch(task=Shaped, init_from="first")
    launch(task=Shaped, init_from="first", slope=0.5)
    settings = read_json("run/checkpoints/step-00000003/state.json")["settings"]
    assert (settings["heads"], settings["learning_rate"]) == (2, Config.learning_rate)
    assert "other settings: alpha 2 -> 1.0" in capsys.readouterr().out


def test_a_resume_keeps_the_micro_batch_size_over_a_tasks_default():
    launch(task=Shaped, micro_batch_size=1, stop_at_step=1)
    launch(task=Shaped)
    assert (
        read_json("run/checkpoints/step-00000003/state.json")["settings"]["micro_batch_size"] == 1
    )


def in_a_table(values, noise=0.0):
    class Rows(torch.utils.data.Dataset):
        table = pd.DataFrame({"x": values})

        def __len__(self):
            return len(values)

        def __getitem__(self, index):
            x = torch.tensor([self.table.x[index] * (1 + noise)], dtype=torch.float32)
            return {"x": x, "augmented": np.random.default_rng().random(), "drawn": torch.rand(1)}

    class Task(Tiny):
        def build_dataset(self, split):
            return Rows() if split == "train" else None

        def training_step(self, model, batch):
            return model(batch["x"]).square().mean()

    return Task


def test_a_dataset_is_known_by_what_repeats_in_its_samples():
    values = np.linspace(1, 2, 200)
    launch(task=in_a_table(values), stop_at_step=1)
    launch(task=in_a_table(values, noise=1e-7), stop_at_step=2)  # as another machine would round
    values[77] += 0.1
    with pytest.raises(TrainerError, match=r"other values in sample\.x"):
        launch(task=in_a_table(values))
    assert saved_steps("run") == [1, 2]


@pytest.mark.parametrize(
    "sample",
    [
        lambda value: np.array([1.7e9, value]),
        lambda value: pd.Series({"a": value, "b": "text"}),
        lambda value: [{"content": f"said {value}"}] * 20,
        lambda value: f"// {value} / code",
    ],
)
def test_a_change_shows_in_any_kind_of_field(sample):
    before, after = (summarize([sample(value)] * 50) for value in (0.25, 0.5))
    assert changed_fields(before, after) and before == summarize([sample(0.25)] * 50)


class KeepsAVocabulary(Tiny):
    checkpointed_task_files = ("words",)

    def prepare_data(self):
        if self.config.mode == "train":
            (self.output_dir / "task/words").mkdir(parents=True, exist_ok=True)
            (self.output_dir / "task/words/list.txt").write_text(self.output_dir.name)

    def load_task_files(self, folder):
        self.words = folder and (folder / "words/list.txt").read_text()

    def compute_metrics(self, outputs):
        return {self.words or "none": 1.0}


def test_a_checkpoint_carries_the_files_that_give_it_meaning():
    for name in ("first", "second"):
        launch("fit", name, task=KeepsAVocabulary)
    shutil.copytree("first/checkpoints/step-00000003", "second/checkpoints/borrowed")
    for source in ("first", "first/model.safetensors", "second/checkpoints/borrowed"):
        assert "eval/first" in launch(
            "evaluate", "second", None, KeepsAVocabulary, init_from=source
        )


# Large jobs, and folders that take no files


def test_a_rank_gathers_on_while_its_tensor_is_being_written():
    has_gathered_on = threading.Event()

    def gathered():
        yield "model", torch.ones(2**23)
        has_gathered_on.set()  # That stands for the gathers of the other ranks' tensors.
        yield "model", torch.ones(1)

    waits = []
    tensors.write_behind(gathered(), lambda *_: waits.append(has_gathered_on.wait(5)))
    assert waits == [True, True]


def test_no_rank_gathers_far_ahead_of_the_one_that_writes():
    class Counts:
        waits, size = 0, 2

        def wait_for_all(self):
            self.waits += 1

    large = torch.empty(2**26, device="meta")
    world, entry = Counts(), tensors.Entry(large.shape, large.dtype, lambda: large)
    for number, _ in enumerate(tensors.assembled({"model": dict.fromkeys("abcde", entry)}, world)):
        assert world.waits == number // 2  # Each of the two ranks has had one to write.


@pytest.mark.parametrize("mode", ["train", "eval", "predict"])
def test_a_read_only_run_gets_a_message_with_the_folder_and_the_flag(mode, monkeypatch):
    launch()
    real_open = os.open

    def read_only(path, *args, **kwargs):
        if str(path).startswith(("run", str(Path("run").resolve()))):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", read_only)  # Permissions would not stop root.
    monkeypatch.setattr("trainer.run.folder_lock.FileIO", lambda path, _: read_only(path))
    method = {"train": "fit", "eval": "evaluate", "predict": "predict"}[mode]
    with pytest.raises(TrainerError, match="Cannot write in run: Read-only.*--output_dir"):
        command(f"--output_dir run --mode {mode}", method)
