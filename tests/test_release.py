"""Release 1.0.0's programs run on this library, and its runs go on under this code."""

import json
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest

from harness import ROOT, difference, on_ranks, run_as_main, run_script

PREDICT_DATA = {
    "forecast": "inputs/shops.csv",
    "classify": "inputs/reviews.csv",
    "pretrain": "inputs/prompts.txt",
    "finetune": "inputs/sums.jsonl",
}
BACKENDS = {"cpu": 1, "ddp": 2, "fsdp": 2, "deepspeed": 2}


def each_task_on(*backends):
    """Each task on the backend given for it, and in the slow tier on the others."""
    return pytest.mark.parametrize(
        ("task", "backend"),
        [
            pytest.param(task, backend, marks=() if backend == usual else pytest.mark.slow)
            for task, usual in zip(PREDICT_DATA, backends, strict=True)
            for backend in BACKENDS
        ],
    )


@pytest.fixture(autouse=True)
def unpacked(in_a_scratch_folder):
    for name, folder in (("code", "release"), ("runs", ".")):
        with tarfile.open(ROOT / f"tests/data/release-1.0.0/{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")


def run_released(script, *flags):
    run_as_main(Path("release", script), *flags)
    for package in ("tasks", "networks", "utils"):
        assert Path(sys.modules[package].__file__).is_relative_to(Path("release").resolve())
    assert Path(sys.modules["trainer"].__file__).is_relative_to(ROOT)


def as_released(task):
    return ["-c", f"stopped/{task}/config.yaml"]


@each_task_on("ddp", "cpu", "deepspeed", "fsdp")
def test_the_released_programs_train_on_this_library(task, backend):
    flags = [*as_released(task), "--output_dir=run"]
    on_ranks(BACKENDS[backend], run_released, f"{backend}_train.py", *flags).ok()
    assert difference("run", f"finished/{task}") < 1e-5


def test_the_released_preprocess_runs_on_this_library():
    output = on_ranks(1, run_released, "preprocess.py", *as_released("forecast")).ok().output
    assert "80 rows, 2 series by shop" in output


@each_task_on("fsdp", "deepspeed", "ddp", "cpu")
def test_a_released_run_resumes_evaluates_and_predicts(task, backend):
    run, finished = Path("stopped", task), Path("finished", task)
    before = (run / "metrics.jsonl").read_text()
    flags = [*as_released(task), f"--output_dir={run}"]
    run_script(f"{backend}_train.py", *flags, ranks=BACKENDS[backend]).ok()
    assert (run / "metrics.jsonl").read_text().startswith(before)  # so it did not start afresh
    assert difference(run, finished) < 1e-5

    run_script("cpu_train.py", f"--output_dir={run}", "--mode=eval").ok()
    metrics, expected = (json.loads((each / "eval.json").read_text()) for each in (run, finished))
    metrics.pop("eval/bits_per_byte", None)  # which the release did not have
    assert metrics == pytest.approx(expected, rel=1e-4)

    flags = ["--mode=predict", f"--predict_data={PREDICT_DATA[task]}"]
    run_script("cpu_train.py", f"--output_dir={run}", *flags).ok()
    tables = (pd.read_csv(each / "predictions.csv") for each in (run, finished))
    pd.testing.assert_frame_equal(*tables, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", PREDICT_DATA)
def test_a_new_run_has_the_released_results_and_keeps_the_same_files(task):
    run_script("cpu_train.py", *as_released(task), "--output_dir=new").ok()
    on_ranks(1, run_released, "cpu_train.py", *as_released(task), "--output_dir=old").ok()
    assert difference("new", "old") == 0
    new, old = (
        {path.relative_to(run): path.read_bytes() for path in run.rglob("*") if path.is_file()}
        for run in (Path("new/task"), Path("old/task"))
    )
    assert new and new == old
