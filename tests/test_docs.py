"""The manual's code runs, and its flags and links exist."""

import re
import runpy
from pathlib import Path

import pytest

import trainer
from harness import ROOT, difference, run_script, series
from toy import plain_loop

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")]


def write_program(page):
    Path("mine.py").write_text(blocks_of(page)[0].replace("from samestep", "from trainer"))
    return Path("mine.py").resolve()


@pytest.fixture
def launch(monkeypatch):
    def launch(backend, ranks, *arguments):
        monkeypatch.setenv("SAMESTEP_BACKEND", backend)
        output = run_script(*arguments, ranks=ranks).ok().output
        assert "--mode=predict" in arguments or backend in output

    return launch


def test_the_readmes_trainer_runs_unchanged_on_every_backend(launch):
    program = write_program("README.md")
    for backend, ranks in (("cpu", 1), ("ddp", 2), ("fsdp", 2), ("deepspeed", 2)):
        run = backend.upper()
        launch(backend, ranks, program, f"--output_dir={run}", "--hidden=32")
        assert difference("CPU", run) < 1e-5 and series(run, "eval/accuracy")[-1] > 0.8
    assert "Width of the hidden layer" in run_script(program, "--help").ok().output


def test_the_tutorial(launch):
    program = write_program("docs/tutorial.md")
    launch("cpu", 1, program, "--output_dir=whole")
    launch("ddp", 2, program, "--output_dir=run", "--stop_at_step=60")
    launch("fsdp", 3, program, "--output_dir=run")
    launch("ddp", 2, program, "--output_dir=run", "--mode=predict")
    assert difference("whole", "run") < 1e-5 and series("run", "eval/f1")[-1] > 0.9
    assert Path("run/predictions.csv").read_text().count("\n") == 1 + 297


@pytest.mark.quick
def test_the_listed_flags_are_up_to_date():
    render = runpy.run_path(str(ROOT / "scripts/write_flags.py"))["render"]
    assert (ROOT / "docs/reference.md").read_text() == render(), "run scripts/write_flags.py"


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", text)
    ):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [
                heading.lower().replace(" ", "-").replace("'", "") for heading in headings
            ]
    known = set(re.findall(r"\| `--(\w+)`", (ROOT / "docs/reference.md").read_text()))
    assert set(re.findall(r"--([a-z]+_\w+)", text)) - known <= {"include_path"}  # lm-eval's


@pytest.mark.quick
@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_each_shipped_config_parses(path):
    from tasks import TASKS
    from trainer import CPUTrainer
    from trainer.cli import build_trainer

    assert build_trainer(CPUTrainer, TASKS, ["-c", str(path)]).config.loggers == ["wandb"]


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_architecture_pages_backend_and_logger_work():
    task = "from toy import Toy\ntype('Mine', (Toy, AllReduceTrainer), {}).main()"
    Path("mine.py").write_text("\n".join([*blocks_of("docs/architecture.md"), task]))
    flags = ["--output_dir=run", "--sampler=sequential", "--max_epochs=2", "--loggers=lines"]
    run_script(Path("mine.py").resolve(), *flags, ranks=2).ok()
    assert difference("run", plain_loop()[0]) < 1e-5
    assert Path("run/lines.txt").read_text().count("train/loss") == 8


@pytest.mark.quick
def test_the_reference_lists_every_public_name():
    listed = set(
        re.findall(
            r"`(\w+)",
            "".join(
                (ROOT / f"docs/{page}.md").read_text() for page in ("reference", "your-trainer")
            ),
        )
    )
    on_a_trainer = {name for name in dir(trainer.CPUTrainer) if not name.startswith("_")}
    assert {*trainer.__all__, *on_a_trainer} - listed == set()
