"""The manual's code runs, and its flags and links exist."""

import re
import runpy
from pathlib import Path

import pytest

import trainer
from harness import ROOT, difference, run_script, series
from toy import plain_loop

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def write_program(page, backend):
    code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1]
    Path("mine.py").write_text(code.replace("DDPTrainer", f"{backend}Trainer"))
    return Path("mine.py").resolve()


def test_the_readmes_trainer_runs_unchanged_on_every_backend():
    for backend, ranks in (("CPU", 1), ("DDP", 2), ("FSDP", 2), ("DeepSpeed", 2)):
        run_script(
            write_program("README.md", backend),
            f"--output_dir={backend}",
            "--hidden=32",
            ranks=ranks,
        ).ok()
        assert difference("CPU", backend) < 1e-5 and series(backend, "eval/accuracy")[-1] > 0.8
    assert (
        "Width of the hidden layer" in run_script(Path("mine.py").resolve(), "--help").ok().output
    )


def test_the_walk_through():
    page = "docs/walkthrough.md"
    run_script(write_program(page, "CPU"), "--output_dir=whole").ok()
    run_script(write_program(page, "DDP"), "--output_dir=run", "--stop_at_step=60", ranks=2).ok()
    run_script(
        write_program(page, "DeepSpeed"), "--output_dir=run", "--stop_at_step=90", ranks=2
    ).ok()
    run_script(write_program(page, "FSDP"), "--output_dir=run", ranks=3).ok()
    run_script(write_program(page, "FSDP"), "--output_dir=run", "--mode=predict", ranks=2).ok()
    assert difference("whole", "run") < 1e-5 and series("run", "eval/f1")[-1] > 0.9
    assert Path("run/predictions.csv").read_text().count("\n") == 1 + 297


@pytest.mark.quick
def test_the_flags_page_is_up_to_date():
    render = runpy.run_path(str(ROOT / "scripts/write_flags_page.py"))["render"]
    assert (ROOT / "docs/flags.md").read_text() == render(), "run scripts/write_flags_page.py"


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
    known = set(re.findall(r"\| `--(\w+)`", (ROOT / "docs/flags.md").read_text()))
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
            "".join((ROOT / f"docs/{page}.md").read_text() for page in ("reference", "methods")),
        )
    )
    on_a_trainer = {name for name in dir(trainer.CPUTrainer) if not name.startswith("_")}
    assert {*trainer.__all__, *on_a_trainer} - listed == set()
