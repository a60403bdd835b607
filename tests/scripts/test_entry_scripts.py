"""The files that people copy: they match the forecast task, and their instructions work."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from harness import (
    ROOT,
    difference,
    on_ranks,
    rows,
    run_as_main,
    run_script,
    series,
    shell,
    with_marks,
)
from tiny_models import make_model, write_sums, write_text

TRAINERS = {"cpu": "CPU", "ddp": "DDP", "fsdp": "FSDP", "deepspeed": "DeepSpeed"}
SHORT = ("--max_steps=3", "--max_eval_batches=1")

OWN_METHODS = """
    def build_dataset(self, split):
        inputs = torch.randn(640, 4)
        return [{"x": x, "y": x.sum()} for x in inputs]

    def build_model(self):
        return nn.Linear(4, 1)

    def training_step(self, model, batch):
        return self.eval_step(model, batch)["error"].square().mean()

    def eval_step(self, model, batch):
        return {"error": model(batch["x"])[:, 0] - batch["y"]}

    def eval_loop(self, model, batches):
        outputs = self.gather(self.eval_step(model, batch) for batch in batches)
        return {"worst": outputs["error"].abs().max()}
"""


def with_own_model_and_data(backend):
    """A later definition replaces an earlier one, and nothing else is touched."""
    text, main, ending = (ROOT / f"{backend}_train.py").read_text().partition("\nif __name__")
    return text + OWN_METHODS + main + ending


@pytest.fixture
def project():
    """A copy of the project, to edit in place."""
    for name in ("configs", "networks", "scripts", "tasks", "trainer", "utils"):
        shutil.copytree(ROOT / name, Path("project", name))
    for path in [*ROOT.glob("*.py"), *ROOT.glob("*.txt"), ROOT / "pyproject.toml"]:
        shutil.copy(path, "project")
    Path("project/raw_data").symlink_to(ROOT / "raw_data")
    return Path("project").resolve()


def run_the_forecast_task(backend, *flags):
    import trainer
    from tasks import TASKS

    sys.argv = ["task.py", *flags]
    getattr(trainer, f"{TRAINERS[backend]}Trainer").main(tasks=TASKS)


def check_against_the_forecast_task(backend, *flags):
    run_script(f"{backend}_train.py", *flags, "--output_dir=script").ok()
    on_ranks(1, run_the_forecast_task, backend, *flags, "--output_dir=task").ok()
    script, task = (
        {**yaml.safe_load(Path(run, "config.yaml").read_text()), "output_dir": None}
        for run in ("script", "task")
    )
    assert script == task and difference("script", "task") == 0
    script, task = (
        {name: value for name, value in rows(run, "eval/loss")[-1].items() if "eval/" in name}
        for run in ("script", "task")
    )
    assert script == pytest.approx(task, rel=1e-12)


def write_table():
    values = ["" if n % 11 == 5 else n * n % 7 for n in range(90)]
    Path("table.csv").write_text("t,y\n" + "".join(f"{n},{y}\n" for n, y in enumerate(values)))
    return ["--train_data=table.csv", "--target_column=y", "--window=4", "--horizon=2"]


@pytest.mark.parametrize("backend", TRAINERS)
def test_each_script_is_the_forecast_task(backend):
    check_against_the_forecast_task(backend, *write_table())


@pytest.mark.slow
@pytest.mark.parametrize("backend", TRAINERS)
def test_each_script_steps_a_plateau_scheduler(backend):
    arguments = "--scheduler_args={patience: 0, threshold: 0.9}"
    flags = ["--scheduler=plateau", arguments, "--log_every=1"]
    check_against_the_forecast_task(backend, *write_table(), *flags)
    assert series("script", "train/lr")[-1] < 1e-4


def test_a_copy_takes_a_model_and_data_of_ones_own():
    Path("mine.py").write_text(with_own_model_and_data("ddp"))
    mine = Path("mine.py").resolve()
    flags = ["--learning_rate=0.3", "--output_dir=run", "--train_data=absent.csv"]
    output = run_script(mine, *flags, ranks=2).ok().output
    assert "--train_data is set, but" in output
    assert series("run", "eval/worst")[-1] < 2 and "weather" not in output
    run_script(mine, "--mode=predict", "--output_dir=run").ok()
    assert Path("run/predictions.csv").read_text().startswith("error\n")


@pytest.mark.slow
@pytest.mark.parametrize("backend", with_marks(TRAINERS, sweep=["cpu", "fsdp", "deepspeed"]))
def test_the_instructions_work_in_place_and_in_a_copy(project, backend):
    train, infer = (project / f"scripts/run_{mode}_{backend}.sh" for mode in ("train", "infer"))
    Path("my_train.py").write_text(with_own_model_and_data(backend))
    shell("sh", train, "--output_dir=copy", ENTRY="my_train.py").ok()
    Path("my_train.py").replace(project / f"{backend}_train.py")
    shell("sh", train, "--output_dir=edited").ok()
    assert difference("copy", "edited") == 0 and series("edited", "eval/worst")
    shell("sh", infer, "--output_dir=edited", NPROC=1).ok()
    assert Path("edited/predictions.csv").read_text().count("\n") == 1 + 640


@pytest.mark.slow
def test_an_edited_loss_changes_the_forecast_and_no_other_task():
    text = (ROOT / "cpu_train.py").read_text()
    Path("mine.py").write_text(text.replace("errors.square()", "errors.abs()"))
    pretrain = ["--task=pretrain", f"--train_data={write_text()}", "--width=16"]
    for flags, is_changed in (([], True), (pretrain, False)):
        for script, run in ((Path("mine.py").resolve(), "mine"), ("cpu_train.py", "shipped")):
            run_script(script, *flags, *SHORT, f"--output_dir={run}", "--overwrite").ok()
        assert (difference("mine", "shipped") > 0) == is_changed


@pytest.mark.parametrize(
    ("flags", "environment", "loggers"),
    [
        ([], {}, "wandb"),
        ([], {"SAMESTEP_LOGGERS": "tensorboard"}, "tensorboard"),
        ([], {"SAMESTEP_LOGGERS": ""}, ""),
        ([], {"ENTRY": "project/cpu_train.py"}, None),
        (["--task", "classify"], {}, None),
        (["-c", "mine.yaml"], {}, None),
    ],
)
def test_a_launch_script_adds_no_flag_and_defaults_to_wandb(project, flags, environment, loggers):
    report = "import os, sys; print((sys.argv[1:], os.getenv('SAMESTEP_LOGGERS')))"
    (project / "cpu_train.py").write_text(report)
    environment = {"SAMESTEP_LOGGERS": None, **environment}
    outcome = shell("sh", project / "scripts/run_train_cpu.sh", *flags, **environment).ok()
    assert outcome.output.splitlines()[-1] == str((flags, loggers))


def test_preprocess_runs_ones_own_preparation_and_takes_any_backends_flags():
    own = 'open("table.csv", "w").write("y\\n" + "1\\n2\\n" * 15 * self.world.size)\n        '
    text = (ROOT / "preprocess.py").read_text()
    Path("mine.py").write_text(text.replace("super().prepare_data", own + "super().prepare_data"))
    flags = ["--train_data=table.csv", "--target_column=y", "--zero_stage=3"]
    assert "30 rows" in run_script(Path("mine.py").resolve(), *flags).ok().output


@pytest.mark.slow
def test_preprocess_takes_a_trainer_of_ones_own():
    hook = "\n    def prepare_data(self):\n        print('ranks:', self.world.size)\n"
    own = with_own_model_and_data("ddp").replace(OWN_METHODS, OWN_METHODS + hook)
    Path("my_train.py").write_text(own)
    text = (ROOT / "preprocess.py").read_text().replace("=TASKS", '={"mine": MyDDPTrainer}')
    Path("mine.py").write_text("from my_train import MyDDPTrainer\n" + text)
    assert "ranks: 1" in run_script(Path("mine.py").resolve(), "--hidden=3").ok().output


def run_without(packages, *flags):
    find_spec = importlib.util.find_spec
    importlib.util.find_spec = lambda name, *rest: (
        None if name in packages else find_spec(name, *rest)
    )
    run_as_main(ROOT / "cpu_train.py", *flags, "--max_steps=1")


def test_a_run_asks_only_for_the_packages_that_it_uses():
    model = make_model("llama", "llama")
    tune = ["--task=finetune", f"--pretrained_model={model}", f"--train_data={write_sums()}"]
    every = ["transformers", "peft", "datasets"]
    on_ranks(1, run_without, ["peft", "datasets"], *tune).ok()
    on_ranks(1, run_without, every[1:], *tune, "--lora_rank=2").refused("needs peft, which")
    on_ranks(1, run_without, every, *tune).refused("needs transformers, which")
    on_ranks(1, run_without, every, "--train_data=hf:folder").refused("needs datasets, which")
