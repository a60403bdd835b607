"""`--mode export` writes the export of any saved weights."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from harness import difference, on_ranks, run_script, weights
from tiny_models import make_model, write_sums
from toy import Toy, call, fit


def export(backend, ranks, task=Toy, **settings):
    return on_ranks(ranks, call, "write_export", backend, task, **settings)


def test_a_trainer_without_an_export_gets_the_weights_of_any_checkpoint():
    fit("cpu", 1, "short", max_steps=2).ok()
    fit("ddp", 2, "run", max_steps=4, save_every=2, keep_every=2).ok()
    early = "run/checkpoints/step-00000002"
    export("fsdp", 2, init_from=early, output_dir="early").ok()
    assert difference("short", "early/export") < 1e-6
    assert json.loads(Path("early/export/samestep.json").read_text())["step"] == 2
    export("cpu", 1, init_from=early, output_dir="run").refused("holds a finished run")
    export("cpu", 1, output_dir="run").ok()
    assert difference("run", "run/export") == 0
    export("cpu", 1, output_dir="nothing").refused("no checkpoint")
    assert "earlier weights" in fit("cpu", 1, "run", max_steps=5).ok().output
    assert not Path("run/export").exists()


class WritesItsStep(Toy):
    def export(self, weights, folder):
        total = sum(weight.sum().item() for weight in load_file(weights).values())
        (folder / f"sum-{total:.4f}.txt").write_text("")


def test_an_export_of_an_unfinished_run_gives_way_to_the_final_one():
    fit("cpu", 1, "run", WritesItsStep, stop_at_step=2).ok()
    export("cpu", 1, WritesItsStep, output_dir="run").ok()
    (early,) = Path("run/export").glob("sum-*")
    Path("run/export/README.md").write_text("mine")
    fit("cpu", 1, "run", WritesItsStep).ok()
    names = sorted(path.name[:4] for path in Path("run/export").iterdir())
    assert names == ["READ", "same", "sum-"] and not early.exists()


@pytest.mark.parametrize("flags", [[], ["--lora_rank=2"]])
def test_a_task_exports_without_its_data(flags):
    tune = ["--task=finetune", f"--pretrained_model={make_model('llama', 'base')}", *flags]
    run_script("cpu_train.py", *tune, f"--train_data={write_sums()}", "--output_dir=run").ok()
    Path("sums.jsonl").unlink()
    run_script("cpu_train.py", "--mode=export", "--init_from=run", "--output_dir=again").ok()
    first, second = ({p.name: p for p in Path(run, "export").iterdir()} for run in ("run", "again"))
    assert first.keys() == second.keys()
    for name in first.keys() - {"samestep.json", "adapter_config.json", "tokenizer_config.json"}:
        assert first[name].read_bytes() == second[name].read_bytes(), name


@pytest.mark.slow
def test_in_a_store(bucket):
    url = f"{bucket.url}/run"
    fit("cpu", 1, url, WritesItsStep, stop_at_step=2).ok()
    export("ddp", 2, WritesItsStep, output_dir=url).ok()
    fit("cpu", 1, url, WritesItsStep, stop_at_step=3).ok()
    export("cpu", 1, output_dir=url).ok()
    run = bucket.copy() / "run"
    names = sorted(path.name for path in (run / "export").iterdir())
    assert names == ["model.safetensors", "samestep.json"] and weights(run / "export")
