"""Each release's programs run on this library, and its runs go on under this code."""

import json
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import yaml

from harness import ROOT, difference, on_ranks, run_as_main, run_script, series, with_marks

PREDICT_DATA = {
    "forecast": "inputs/shops.csv",
    "classify": "inputs/reviews.csv",
    "pretrain": "inputs/prompts.txt",
    "finetune": "inputs/sums.jsonl",
    "preference": "inputs/pairs.jsonl",
    "speech": "inputs/held_clips",
}
FIRST_TASKS = ["forecast", "classify", "pretrain", "finetune"]
BACKENDS = {"cpu": 1, "ddp": 2, "fsdp": 2, "deepspeed": 2}
TRAINERS = {"cpu": "CPU", "ddp": "DDP", "fsdp": "FSDP", "deepspeed": "DeepSpeed"}


def on_each_backend(*values, usual, others=pytest.mark.slow):
    """A case on its usual backend, and in a later tier on the others."""
    return [
        pytest.param(*values, backend, marks=() if backend == usual else others)
        for backend in BACKENDS
    ]


def unpack(release):
    for name, folder in (("code", "release"), ("runs", ".")):
        with tarfile.open(ROOT / f"tests/data/release-{release}/{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")


def run_released(script, *flags):
    """Release 1.0.0's scripts come with their own tasks."""
    run_as_main(Path("release", script), *flags)
    for package in ("tasks", "networks", "utils"):
        assert Path(sys.modules[package].__file__).is_relative_to(Path("release").resolve())
    assert Path(sys.modules["trainer"].__file__).is_relative_to(ROOT)


def as_released(task):
    return ["-c", f"stopped/{task}/config.yaml"]


@pytest.mark.parametrize(
    ("task", "backend"),
    [
        *on_each_backend("forecast", usual="ddp"),
        *on_each_backend("classify", usual="cpu"),
        *on_each_backend("pretrain", usual="deepspeed"),
        *on_each_backend("finetune", usual="fsdp"),
    ],
)
def test_the_released_programs_train_on_this_library(task, backend):
    unpack("1.0.0")
    flags = [*as_released(task), "--output_dir=run"]
    on_ranks(BACKENDS[backend], run_released, f"{backend}_train.py", *flags).ok()
    assert difference("run", f"finished/{task}") < 1e-5


def test_the_released_preprocess_runs_on_this_library():
    unpack("1.0.0")
    output = on_ranks(1, run_released, "preprocess.py", *as_released("forecast")).ok().output
    assert "80 rows, 2 series by shop" in output


@pytest.mark.parametrize("backend", with_marks(BACKENDS, slow=["cpu", "fsdp", "deepspeed"]))
def test_the_released_entry_scripts_train_with_these_tasks(backend):
    unpack("1.1.0")
    script = Path(f"release/{backend}_train.py").resolve()
    run_script(script, *as_released("forecast"), "--output_dir=run", ranks=BACKENDS[backend]).ok()
    assert difference("run", "finished/forecast") < 1e-5


@pytest.mark.parametrize(
    "example", ["contrastive", "gan", "mean_teacher", "sophia", "staged_finetuning"]
)
def test_the_released_examples_have_their_released_losses(example):
    unpack("1.1.0")
    flags = ["--output_dir=run", "--max_steps=3", "--log_every=1"]
    if example == "staged_finetuning":
        flags.append("--pretrain")
    run_script(Path(f"release/examples/{example}.py").resolve(), *flags).ok()
    expected = series(f"finished/{example}", "train/loss")
    assert series("run", "train/loss") == pytest.approx(expected, rel=1e-4)


def test_the_released_search_runs():
    pytest.importorskip("optuna")
    unpack("1.1.0")
    script = Path("release/examples/search.py").resolve()
    assert "Best accuracy 0." in run_script(script, "--trials=2", "--epochs=1").ok().output


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *on_each_backend("two_optimizers", usual="deepspeed"),
        *on_each_backend("fp16", usual="ddp"),
        *on_each_backend("ema", usual="fsdp"),
        *on_each_backend("cooldown", usual="cpu"),
        ("deterministic", "cpu"),
        ("deterministic", "fsdp"),
        ("forward_write", "cpu"),
        ("forward_write", "ddp"),
    ],
)
def test_a_released_toy_run_resumes_with_all_its_state(name, backend, monkeypatch):
    unpack("1.1.0")
    run, finished = Path("stopped", name), Path("finished", name)
    before = (run / "metrics.jsonl").read_text()
    _, *command = json.loads((run / "run.json").read_text())["command"]
    flags = [flag for flag in command if not flag.startswith(("--stop_at_step", "--zero_stage"))]
    if (name, backend) == ("cooldown", "deepspeed"):
        flags.append("--zero_stage=0")  # That run is deterministic, which the other stages refuse.
    monkeypatch.setenv("TRAINER", f"{TRAINERS[backend]}Trainer")
    run_script(Path("release/toy_train.py").resolve(), *flags, ranks=BACKENDS[backend]).ok()
    assert (run / "metrics.jsonl").read_text().startswith(before)  # so it did not start afresh
    assert difference(run, finished) < 1e-5
    for key in ("train/loss", "train/lr", "eval/loss"):
        assert series(run, key) == pytest.approx(series(finished, key), rel=1e-4)
    settings = yaml.safe_load((run / "config.yaml").read_text())
    assert settings["per_micro_batch_loss"] and settings["sync_batch_norm"] is False  # as it began
    if name == "fp16":  # the weights would not show a loss scale that had started afresh
        state = json.loads((run / "checkpoints/step-00000009/state.json").read_text())
        assert state["loss_scale"] == {"scale": 65536.0, "good_steps": 9}


@pytest.mark.parametrize(
    ("release", "task", "backend"),
    [
        *on_each_backend("1.0.0", "forecast", usual="fsdp"),
        *on_each_backend("1.0.0", "classify", usual="deepspeed"),
        *on_each_backend("1.0.0", "pretrain", usual="ddp"),
        *on_each_backend("1.0.0", "finetune", usual="cpu"),
        *on_each_backend("1.1.0", "forecast", usual="cpu", others=pytest.mark.sweep),
        *on_each_backend("1.1.0", "classify", usual="ddp", others=pytest.mark.sweep),
        *on_each_backend("1.1.0", "pretrain", usual="fsdp", others=pytest.mark.sweep),
        *on_each_backend("1.1.0", "finetune", usual="deepspeed", others=pytest.mark.sweep),
        *on_each_backend("1.1.0", "preference", usual="cpu", others=pytest.mark.sweep),
        *on_each_backend("1.1.0", "speech", usual="cpu", others=pytest.mark.sweep),
    ],
)
def test_a_released_run_resumes_evaluates_and_predicts(release, task, backend):
    if task == "speech":
        pytest.importorskip("soundfile")
        pytest.importorskip("jiwer")
    unpack(release)
    run, finished = Path("stopped", task), Path("finished", task)
    before = (run / "metrics.jsonl").read_text()
    flags = [*as_released(task), f"--output_dir={run}"]
    run_script(f"{backend}_train.py", *flags, ranks=BACKENDS[backend]).ok()
    assert (run / "metrics.jsonl").read_text().startswith(before)  # so it did not start afresh
    assert difference(run, finished) < 1e-5

    run_script("cpu_train.py", f"--output_dir={run}", "--mode=eval").ok()
    metrics, expected = (json.loads((each / "eval.json").read_text()) for each in (run, finished))
    assert metrics.pop("step") == series(run, "step")[-1]
    if release == "1.0.0":
        metrics.pop("eval/bits_per_byte", None)  # which that release did not have
    assert metrics == pytest.approx(expected, rel=1e-4)

    flags = ["--mode=predict", f"--predict_data={PREDICT_DATA[task]}"]
    run_script("cpu_train.py", f"--output_dir={run}", *flags).ok()
    tables = (pd.read_csv(each / "predictions.csv") for each in (run, finished))
    pd.testing.assert_frame_equal(*tables, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", FIRST_TASKS)
def test_a_new_run_has_the_released_results_and_keeps_the_same_files(task):
    unpack("1.0.0")
    run_script("cpu_train.py", *as_released(task), "--output_dir=new").ok()
    on_ranks(1, run_released, "cpu_train.py", *as_released(task), "--output_dir=old").ok()
    assert difference("new", "old") == 0
    new, old = (
        {path.relative_to(run): path.read_bytes() for path in run.rglob("*") if path.is_file()}
        for run in (Path("new/task"), Path("old/task"))
    )
    assert new and new == old
