"""The commands that users type, through real launchers."""

import json
import os
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import ROOT, difference, free_port, run_script, shell, wait_until
from tasks.finetune import Finetune
from tiny_models import make_model, write_records, write_sums
from toy import fit

SHORT = ("--max_steps", "5", "--max_eval_batches", "2")


def train(backend, folder, *flags, **environment):
    return shell(
        "sh",
        ROOT / f"scripts/run_train_{backend}.sh",
        *SHORT,
        "--output_dir",
        folder,
        *flags,
        **environment,
    )


@pytest.mark.slow
def test_the_four_scripts_agree_and_two_can_run_at_once():
    backends = ["cpu", "ddp", "fsdp", "deepspeed"]
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(lambda backend: train(backend, f"a {backend}").ok(), backends))
    for backend, outcome in zip(backends, outcomes, strict=True):
        assert difference("a cpu", f"a {backend}") < 1e-5
        assert "eval/rmse" in outcome.output and f"files are in a {backend}" in outcome.output
        assert ("2 on cpu" in outcome.output) == (backend != "cpu")
        flags = ["--output_dir", "a ddp", "--predict_data", ROOT / "raw_data/jfk_weather.csv"]
        shell("sh", ROOT / f"scripts/run_infer_{backend}.sh", *flags, NPROC=1).ok()
        assert Path("a ddp/predictions.csv").read_text().count("\n") == 8706 - 24 + 2
        Path("a ddp/predictions.csv").unlink()


@pytest.mark.slow
def test_a_script_shows_an_error_once_and_without_the_launchers_traceback():
    outcome = train("ddp", "run", "--learning_rat", "1").refused()
    assert outcome.output.count("Did you mean") == 1
    train("ddp", "run", NPROC="two").refused("NPROC")
    train("ddp", "run", NNODES=2).refused("MASTER_ADDR")
    train("ddp", "run", PYTHON="absent").refused("Set PYTHON")


@pytest.mark.slow
def test_deepspeeds_own_launcher():
    launcher = [
        Path(sys.executable).with_name("deepspeed"),
        "--num_accelerators=2",
        f"--master_port={free_port()}",
    ]
    flags = ["--master_addr=127.0.0.1", ROOT / "deepspeed_train.py", *SHORT, "--output_dir=run"]
    assert (
        "2 on cpu"
        in shell(*launcher, *flags, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES=None).ok().output
    )
    run_script("cpu_train.py", *SHORT, "--output_dir=one").ok()
    assert difference("one", "run") < 1e-5


@pytest.mark.slow
def test_the_gpu_tests_run_on_a_cpu():
    chosen = "test_equals_a_plain_full_batch_loop and (cpu or fsdp)"
    output = (
        shell(
            "sh",
            ROOT / "scripts/test.sh",
            "-m",
            "gpu",
            "-k",
            chosen,
            "-n",
            0,
            "tests/trainer/test_same_step.py",
        )
        .ok()
        .output
    )
    assert " passed" in output and "skipped" not in output and "device: the CPU" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("jobs", "rows"),
    [(["--jobs", "small", "sampling"], 4), pytest.param([], 15, marks=pytest.mark.sweep)],
)
def test_the_gpu_benchmark_runs_on_a_cpu(jobs, rows):
    pytest.importorskip("accelerate", reason="Hugging Face's Trainer needs it")
    command = ["sh", ROOT / "scripts/benchmark.sh", "gpu", "--results", "results", *jobs]
    output = shell(*command, timeout=380).ok().output
    (table,) = json.loads(Path("results/gpu.json").read_text())
    assert len(table["rows"]) == 1 + rows and "failed" not in output, output


def export_a_model(**options):
    settings = dict(
        pretrained_model=make_model("llama", "llama"), train_data=write_sums(), max_steps=1
    )
    fit("cpu", 1, "run", Finetune, **settings, **options).ok()


@pytest.mark.slow
def test_an_export_is_served_on_localhost():
    pytest.importorskip("uvicorn", reason="needs the serve extra")
    export_a_model(lora_rank=2, merge_lora=True)
    port = free_port()
    command = ["sh", ROOT / "scripts/serve.sh", "run/export", "--port", str(port)]
    server = subprocess.Popen(command, env={**os.environ, "PYTHON": sys.executable})
    question = {
        "model": "run/export",
        "messages": [{"role": "user", "content": "1+1"}],
        "max_tokens": 3,
    }
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(question).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        wait_until(
            lambda: (
                server.poll() is not None
                or f"0100007F:{port:04X}" in Path("/proc/net/tcp").read_text()
            ),
            timeout=240,
        )
        with urllib.request.urlopen(request, timeout=60) as reply:
            assert 1 <= json.load(reply)["usage"]["completion_tokens"] <= 3
    finally:
        server.kill()
        server.wait()


@pytest.mark.sweep
def test_an_adapter_is_scored_by_lm_eval_on_a_local_file():
    pytest.importorskip("lm_eval", reason="needs the score extra")
    export_a_model(lora_rank=2)
    data = write_records(
        "quiz.jsonl", [{"question": "1+1", "choices": ["2", "3"], "right": n} for n in (0, 1)]
    )
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": data}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
    }
    Path("quiz").mkdir()
    Path("quiz/quiz.yaml").write_text(json.dumps(task))
    flags = ["--include_path", "quiz", "--tasks", "quiz", "--output_path", "scores"]
    shell("sh", ROOT / "scripts/score.sh", "run/export", *flags).ok()
    (results,) = Path("scores").rglob("results*.json")
    assert json.loads(results.read_text())["results"]["quiz"]["acc,none"] == 0.5
