"""The configs for a GPU train as they ship, but for the size of their models."""

import math

import pytest

from harness import GPUS, ROOT, Job, run_as_main, series
from tiny_models import make_model, write_sums, write_text


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", ["gpu", "gpu_lora", "gpu_pretrain"])
def test_it_trains(name):
    model = make_model("llama", "llama", hidden_size=64)
    sizes = ["--context=16", "--width=32", "--layers=2", "--heads=2", "--global_batch_size=8"]
    own = {
        "gpu": ["--task=finetune", f"--pretrained_model={model}", f"--train_data={write_sums()}"],
        "gpu_lora": [f"--pretrained_model={model}", f"--train_data={write_sums()}"],
        "gpu_pretrain": [f"--tokenizer={model}", f"--train_data={write_text()}", *sizes],
    }
    flags = ["-c", ROOT / f"configs/{name}.yaml", *own[name], "--output_dir=run", "--loggers=none"]
    flags += ["--max_steps=5", "--log_every=1", "--warmup=0", "--learning_rate=3e-3"]
    if not GPUS:  # Inductor takes minutes for a CPU.
        flags.append("--compile_backend=eager")
    Job(1, run_as_main, ROOT / "ddp_train.py", *flags).wait(timeout=280).ok()
    losses = series("run", "train/loss")
    assert len(losses) == 5 and all(map(math.isfinite, losses)) and losses[-1] < losses[0]
