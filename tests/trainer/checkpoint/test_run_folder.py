"""A run's folder loses nothing: under --overwrite, restarts, failing evaluations and full disks."""

import errno
import json
import os
import random
import resource
import shlex
import shutil
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import SafetensorError

import toy
from harness import difference, on_ranks, rows, saved_steps, series
from tiny import Tiny, command, fail, files, launch, terminate
from trainer import TrainConfig, TrainerError
from trainer.checkpoint import format as checkpoint_format
from trainer.errors import Interrupted
from trainer.run.folder import RunFolder


def write(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_that_never_held_a_run_keeps_its_files(overwrite):
    write("run/checkpoints/best.pt", "run/export/model.onnx", "run/task/notes.txt")
    before = files()
    with pytest.raises(TrainerError, match="checkpoints, export, task") as refusal:
        launch(overwrite=overwrite)
    assert "--overwrite" not in str(refusal.value) and files() == before


def test_overwrite_spares_what_was_added_to_a_run():
    launch(stop_at_step=1)
    write("run/checkpoints/best.pt", "run/export/model.onnx")
    launch(overwrite=True, stop_at_step=2)
    assert saved_steps("run") == [2] and saved_steps("run/.replaced") == [1]
    launch()
    assert not list(Path("run").glob(".re*"))
    assert Path("run/checkpoints/best.pt").exists() and Path("run/export/model.onnx").exists()


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"monitor": "eval/los", "monitor_mode": "min"}, TrainerError),
        ({"when": {"step 2": fail}}, ZeroDivisionError),
    ],
)
def test_an_overwrite_that_gets_nowhere_leaves_the_old_run(settings, error):
    launch()
    before = files()
    with pytest.raises(error):
        launch(overwrite=True, alpha=2, **settings)
    assert files() == before


def test_a_signal_at_the_start_of_an_overwrite_leaves_the_old_run():
    launch()
    before = files()
    outcome = on_ranks(1, launch, overwrite=True, when={"start": terminate})
    assert outcome.codes == [128 + signal.SIGTERM] and files() == before


@pytest.mark.parametrize("place", ["start", "step 5"])
def test_a_restart_neither_cancels_an_overwrite_nor_repeats_it(monkeypatch, place):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")  # as with a static rendezvous
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    settings = dict(overwrite=True, max_epochs=2)
    launch(**settings)
    old_id = json.loads(Path("run/run.json").read_text())["id"]
    with pytest.raises(ZeroDivisionError):
        launch(when={place: fail}, **settings)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    launch(when={"step 1": fail} if place != "start" else {}, **settings)
    assert json.loads(Path("run/run.json").read_text())["id"] != old_id


def test_a_requeued_job_finds_each_launchs_own_folder(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first = launch(output_dir=None, alpha=2)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert launch(output_dir=None, alpha=3)["eval/loss"] != first["eval/loss"]
    assert launch(output_dir=None, alpha=2, when={"step 1": fail}) == first
    assert len(os.listdir("runs")) == 2


def test_the_command_to_continue_turns_off_a_files_overwrite(capsys):
    Path("a.yaml").write_text("overwrite: true\nstop_at_step: 2\noutput_dir: run\n")
    command("-c a.yaml")
    words = shlex.split(capsys.readouterr().out.split("Continue with: ")[1])
    command(" ".join(words[words.index("tiny.py") + 1 :]), when={"step 1": fail})
    assert series("run", "step") == [1, 2, 3, 3]


def test_a_resume_that_fails_leaves_config_yaml():
    launch(stop_at_step=1)
    before = Path("run/config.yaml").read_text()
    with pytest.raises(ZeroDivisionError):
        launch(learning_rate=7.0, when={"step 2": fail})
    assert Path("run/config.yaml").read_text() == before
    launch(learning_rate=0.25)
    assert "learning_rate: 0.25" in Path("run/config.yaml").read_text()


def logs(folder):
    names = ("step", "epoch", "train/loss", "train/lr", "eval/loss", "eval/ema/loss")
    return [[row.get(name) for name in names] for row in rows(folder, "step")]


@pytest.mark.parametrize(("action", "error"), [(fail, ZeroDivisionError), (terminate, Interrupted)])
@pytest.mark.parametrize(
    ("step", "settings"),
    [
        (3, {"scheduler": "plateau", "scheduler_args": {"patience": 0, "threshold": 0.9}}),
        (9, {"ema_decay": 0.5, "monitor": "eval/loss"}),
        (2, {"eval_every": 2, "scheduler": "cosine"}),
        (
            2,
            dict(eval_every=1, log_every=9, monitor="eval/loss", monitor_mode="max")
            | {"early_stopping_patience": 1},
        ),
    ],
)
def test_an_evaluation_that_ends_the_launch_costs_no_step(action, error, step, settings):
    launch("fit", "whole", max_epochs=3, **settings)
    batches = []
    with pytest.raises(error):
        launch(when={f"eval {step}": lambda: batches.append(action())}, max_epochs=3, **settings)
    assert saved_steps("run")[-1] == step and len(batches) <= 1
    launch(when={f"step {step}": fail}, max_epochs=3, **settings)
    assert difference("whole", "run") == 0 and logs("whole") == logs("run")


class SignalledInEvaluation(toy.Toy):
    def eval_step(self, model, batch):
        if self.world.rank == 1 and self.step == 2:
            terminate()
        return super().eval_step(model, batch)


@pytest.mark.parametrize(
    "backend", ["fsdp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp", "zero3"))]
)
def test_all_ranks_leave_an_evaluation_when_one_is_signalled(backend):
    settings = dict(eval_every=2, eval_batch_size=1, micro_batch_size=4)
    toy.fit(backend, 2, "run", SignalledInEvaluation, **settings).refused("saved at step 2")
    assert not rows("run", "eval/loss")
    for folder in ("run", "whole"):
        toy.fit("cpu", 1, folder, **settings).ok()
    assert difference("run", "whole") < 1e-5
    assert series("run", "step") == series("whole", "step")


def test_two_predictions_in_one_folder_each_write_a_whole_file():
    launch()
    launch("predict")
    expected = Path("run/predictions.csv").read_text()
    launch("predict", when={"eval 0": lambda: launch("predict", skip_rows=4)})
    assert Path("run/predictions.csv").read_text() == expected


def test_an_evaluation_outlives_the_rotation_of_its_checkpoint():
    expected = launch()["eval/loss"]
    rotate = {"start": lambda: launch(max_epochs=3, keep_last=1)}
    assert launch("evaluate", when=rotate)["eval/loss"] == expected
    assert saved_steps("run") == [9]


def test_rotation_during_the_search_is_not_taken_for_damage(monkeypatch, capsys):
    launch()
    find_damage = checkpoint_format.Checkpoint.find_damage

    def after_rotation(checkpoint, world):
        monkeypatch.setattr(checkpoint_format.Checkpoint, "find_damage", find_damage)
        launch(max_epochs=2, keep_last=1)
        return find_damage(checkpoint, world)

    monkeypatch.setattr(checkpoint_format.Checkpoint, "find_damage", after_rotation)
    assert launch("evaluate")["eval/loss"] == series("run", "eval/loss")[-1]
    assert "damaged" not in capsys.readouterr().out


def finish_on_a_full_disk(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, before[1]))
    try:
        with pytest.raises(TrainerError, match="File too large.*same command"):
            launch()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_at_the_final_weights():
    launch()
    size = Path("run/model.safetensors").stat().st_size
    Path("run/model.safetensors").unlink()
    on_ranks(1, finish_on_a_full_disk, size).ok()
    assert not list(Path("run").glob(".partial*"))
    for error in (OSError(errno.ENOSPC, "No space"), SafetensorError("No space (os error 28)")):

        def fill(error=error):
            raise error

        with pytest.raises(TrainerError, match="No space.*same command"):
            launch(max_epochs=2, when={"export": fill})
    launch()
    assert json.loads(Path("run/run.json").read_text())["finished"]["step"] == 6


def test_rows_without_a_step_are_kept_and_passed_over():
    launch(stop_at_step=1)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"note": "mine"}\n{"step": null}\n[1]\n')
    launch()
    assert [row["step"] for row in RunFolder(Path("run")).read_metrics()] == [1, 2, 3, 3]
    assert "mine" in Path("run/metrics.jsonl").read_text()


def test_a_branch_from_a_finished_run_is_a_run_of_its_own():
    first = launch("fit", "first")
    assert launch(resume_from="first") == first
    shutil.rmtree("first")
    launch(resume_from="first", max_epochs=2)
    launch("fit", "whole", max_epochs=2)
    assert difference("run", "whole") == 0


@pytest.mark.parametrize(
    ("harm", "settings", "words"),
    [
        (shutil.rmtree, {}, "is missing"),
        (lambda best: (best / "model-00000.safetensors").write_text(""), {}, "is damaged"),
        (lambda best: None, {"eval_data": "other"}, "was scored on another evaluation set"),
    ],
)
def test_a_best_checkpoint_that_no_longer_stands_is_named(capsys, harm, settings, words):
    launch(max_epochs=3, stop_at_step=7, monitor="eval/loss", monitor_mode="max")
    harm(Path("run/checkpoints/step-00000003"))
    if not settings:
        launch("evaluate")
        assert f"step-00000003, {words}" in capsys.readouterr().out
    launch(**settings)
    output = capsys.readouterr().out
    assert f"step-00000003, {words}" in output and "at step 9\n" in output


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict", "preprocess"])
def test_the_callers_state_is_left_as_it_was(method):
    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        between()
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
        state = (handlers, torch.backends.mkldnn.enabled, dict(os.environ))
        return random.random(), np.random.rand(), torch.rand(()).item(), state

    def as_for_a_half_rnn():
        torch.backends.mkldnn.enabled = False

    launch()
    settings = dict(overwrite=method == "fit", when={"start": as_for_a_half_rnn})
    assert draws(lambda: launch(method, **settings)) == draws(lambda: None)


class ManyTensors(Tiny):
    def build_model(self):
        return torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(20)))


def test_a_resume_reads_each_files_header_once(monkeypatch):
    launch(task=ManyTensors, stop_at_step=1)
    opened = []
    real = checkpoint_format.read_header
    monkeypatch.setattr(checkpoint_format, "read_header", lambda f: opened.append(f) or real(f))
    launch(task=ManyTensors)
    assert len(opened) == 3


def test_memory_does_not_grow_with_the_metrics():
    folder = RunFolder(Path())
    Path("metrics.jsonl").write_text('{"step": 1, "train/loss": 0.5}\n' * 10_000)
    tracemalloc.start()
    folder.begin(TrainConfig(), 1)
    count = sum(1 for _ in folder.read_metrics())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000 and peak < 2**20
