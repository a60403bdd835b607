"""The xla backend, on 4 CPU devices. It runs in the oldest environment, whose torch it needs."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from harness import ROOT, difference, run_script, series, shell
from tasks.pretrain import Pretrain
from tiny_models import write_text
from toy import fit, plain_loop

pytestmark = pytest.mark.slow
OLDEST = ROOT / ".venv-oldest"
ON_XLA = dict(
    PYTHON=OLDEST / "bin/python",
    PYTHONPATH=f"{OLDEST}/xla:{ROOT}:{ROOT}/tests",
    LD_LIBRARY_PATH=OLDEST / "lib",
    PJRT_DEVICE="CPU",
    CPU_NUM_DEVICES=4,
)


@pytest.fixture(scope="module")
def with_torch_xla():
    if not (OLDEST.exists() or shutil.which("micromamba")):
        pytest.skip("needs micromamba, to install torch 2.9")
    shell("sh", ROOT / "scripts/install_oldest.sh", "xla", timeout=390).ok()


@pytest.mark.timeout(800)
def test_the_step_the_checkpoints_the_sharding_and_the_refusals(with_torch_xla):
    decoder = dict(train_data=write_text(), width=16, layers=1, context=8, max_steps=9, log_every=1)
    decoder |= dict(global_batch_size=8, micro_batch_size=4, optimizer_args={"eps": 1e-3})
    decoder |= dict(max_grad_norm=0.01, ema_decay=0.5)
    refused = [{"compile": True}, {"deterministic": True}, {"activation_checkpointing": True}]
    # Ragged batches that 4 devices do not divide, with tied, frozen and unused weights.
    toy = dict(sampler="sequential", max_epochs=1, micro_batch_size=5)
    noisy = dict(dropout=0.2, max_steps=2, precision="bf16", optimizer="adamw", eval_every=0)
    runs = dict(crossing=decoder | {"stop_at_step": 8}, toy=toy, noisy=noisy, refused=refused)
    Path("settings.json").write_text(json.dumps(runs))

    fit("cpu", 1, "one", Pretrain, **decoder).ok()
    fit("fsdp", 2, "crossing", Pretrain, stop_at_step=1, **decoder).ok()
    program = Path(__file__).with_name("xla_programs.py")
    shell(ON_XLA["PYTHON"], program, timeout=350, **ON_XLA).ok()
    fit("zero2", 2, "crossing", Pretrain, **decoder).ok()

    assert difference("one", "crossing") < 1e-5
    for name in ("train/loss", "train/grad_norm", "eval/ema/loss"):
        assert series("crossing", name) == pytest.approx(series("one", name), abs=1e-5)
    assert difference("toy", plain_loop(epochs=1)[0]) < 1e-5
    assert difference("hooked-xla", "hooked-cpu") < 1e-5
    assert difference("classes-xla", "classes-cpu") < 1e-5
    assert difference("noisy", "resumed") == 0

    found = json.loads(Path("found.json").read_text())
    assert all("devices=[4,1]" in each for each in found["sharding"]), found["sharding"]
    # The first three steps and the last have audits, which run other shapes.
    assert len(set(found["compiles"][3:6])) == 1, found["compiles"]
    assert len(found["refusals"]) == len(refused)
    for (flag,), message in zip(refused, found["refusals"], strict=True):
        assert f"has no --{flag}" in message


@pytest.mark.timeout(800)
def test_the_scripts_train_the_forecast_and_predict(with_torch_xla):
    flags = [
        "--max_steps",
        2,
        "--hidden",
        8,
        "--window",
        4,
        "--optimizer",
        "sgd",
        "--max_eval_batches",
        1,
    ]
    flags += ["--loggers", "--learning_rate", 0.1]
    run_script("cpu_train.py", *flags, "--output_dir", "one").ok()
    shell("sh", ROOT / "scripts/run_train_xla.sh", *flags, "--output_dir", "xla", **ON_XLA).ok()
    assert difference("one", "xla") < 1e-5
    assert series("xla", "eval/rmse") == pytest.approx(series("one", "eval/rmse"), rel=1e-5)

    pd.read_csv(next(ROOT.glob("raw_data/*.csv"))).head(60).to_csv("new.csv", index=False)
    flags = ["--predict_data", "new.csv", "--output_dir"]
    run_script("cpu_train.py", "--mode", "predict", *flags, "one").ok()
    shell("sh", ROOT / "scripts/run_infer_xla.sh", *flags, "xla", **ON_XLA).ok()
    tables = (pd.read_csv(f"{run}/predictions.csv") for run in ("one", "xla"))
    pd.testing.assert_frame_equal(*tables, atol=1e-4)


def test_without_torch_xla_the_message_says_how_to_get_it():
    run_script("xla_train.py").refused("needs torch_xla", "[xla]")
