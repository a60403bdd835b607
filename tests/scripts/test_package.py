"""The wheel, `samestep new`, and installing beside packages that are already there."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from harness import ROOT, difference, series, shell
from tasks import TASKS

PIP = (sys.executable, "-m", "pip")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = ("deepspeed", "tensorboard", "hf")
SHORT = ("--max_steps", "5", "--max_eval_batches", "2")


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): p for p in paths if "__pycache__" not in p.parts}


def build(source, folder):
    shell(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, source).ok()
    (wheel,) = Path(folder).iterdir()
    return wheel


def samestep(site, *arguments):
    return shell(sys.executable, site / "bin/samestep", *arguments, PYTHONPATH=site)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The project as a git repository, with one more subpackage and one more example."""
    source = tmp_path_factory.mktemp("package") / "source tree"
    ignored = shutil.ignore_patterns(".venv*", ".git", "runs", "cache", ".*_cache")
    shutil.copytree(ROOT, source, ignore=ignored)
    for name in ("trainer/outer/inner/deep.py", "examples/added.py"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text("from trainer import Trainer\n")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "."]):
        subprocess.run(["git", *command], cwd=source, check=True)
    return source


@pytest.fixture(scope="module")
def wheel(source):
    return build(source, source.with_name("wheels"))


@pytest.fixture(scope="module")
def site(wheel):
    """A folder that stands for site-packages, with the wheel installed."""
    site = wheel.parent.with_name("site packages")
    shell(*PIP, "install", "--no-deps", "--target", site, wheel).ok()
    return site


@pytest.mark.slow
def test_the_wheel_and_a_git_url_install_one_package_with_all_its_parts(source, site):
    shell(*PIP, "install", "--no-deps", "--target", "from git", f"git+{source.as_uri()}").ok()
    assert files_in("from git/samestep").keys() == files_in(site / "samestep").keys()
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "samestep",
        "bin",
    }
    assert (site / "samestep/py.typed").exists()
    code = (
        "from samestep import DDPTrainer, FSDPTrainer\n"
        "import samestep.outer.inner.deep, samestep.examples.added"
    )
    shell(sys.executable, "-c", code, PYTHONPATH=site).ok()


SUBCLASS = """
from samestep import DDPTrainer
from samestep.tasks.forecast import Forecast

import networks, tasks, trainer, utils

assert networks.MINE and tasks.MINE and trainer.MINE and utils.MINE

class Mine(Forecast, DDPTrainer):
    pass

Mine.main()
"""
EVERY_TASK = """
from samestep import CPUTrainer
from samestep.tasks import TASKS

CPUTrainer.main(TASKS)
"""


@pytest.mark.slow
def test_a_shipped_task_trains_from_the_wheel_beside_a_users_modules_of_the_same_names(site):
    for name in ("networks", "tasks", "trainer", "utils"):
        Path(f"{name}.py").write_text("MINE = True")
    Path("mine.py").write_text(SUBCLASS)
    installed = files_in(site).keys()
    user = dict(PYTHONPATH=site, SAMESTEP_CACHE=None, XDG_CACHE_HOME=Path("caches").resolve())
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    flags = ["--nproc-per-node=2", "--", "mine.py", *SHORT, "--output_dir=wheel"]
    assert "2 on cpu" in shell(sys.executable, *torchrun, *flags, **user).ok().output
    shell(sys.executable, ROOT / "cpu_train.py", *SHORT, "--output_dir=clone").ok()
    assert difference("wheel", "clone") < 1e-5
    assert files_in(site).keys() == installed and list(Path("caches/samestep").iterdir())


@pytest.mark.slow
def test_the_wheels_other_tasks_are_picked_by_name(site):
    Path("mine.py").write_text(EVERY_TASK)
    Path("a.csv").write_text("text,label\n" + "".join(f"word {n},{n % 2}\n" for n in range(200)))
    flags = ["--task=classify", "--train_data=a.csv", *SHORT]
    assert "eval/accuracy" in shell(sys.executable, "mine.py", *flags, PYTHONPATH=site).ok().output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "name"),
    [("Mein Größtes Café (2)", "mein-grosstes-cafe-2"), ("实验", "my-project"), ("a/_b\\1", "b-1")],
)
def test_a_new_project_is_small_and_named_after_its_folder(site, folder, name):
    assert name in samestep(site, "new", folder).ok().output
    written = files_in(folder)
    assert len([each for each in written if not each.startswith("scripts/run_")]) == 9
    assert written["README.md"].read_text("utf-8").startswith(f"# {Path(folder).name}\n")
    assert tomllib.loads(written["pyproject.toml"].read_text("utf-8"))["project"]["name"] == name
    assert json.loads(written[".vscode/launch.json"].read_text())["configurations"]
    samestep(site, "new", folder).refused("not an empty folder")


def in_project(site, script, *flags, **environment):
    """With `python3` as the interpreter that has the packages, and with PYTHON unset."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment |= dict(PYTHON=None, PATH=path, PYTHONPATH=site, SAMESTEP_LOGGERS="")
    return shell("sh", f"demo/scripts/run_{script}.sh", *flags, **environment).ok().output


@pytest.mark.slow
def test_a_new_project_trains_at_once_on_the_scripts_backend_and_carries_the_library(site):
    samestep(site, "new", "demo").ok()
    flags = ["-c", "demo/config.yaml", "--max_epochs=1", "--output_dir=run"]
    assert "ddp" in in_project(site, "train_ddp", *flags, "--stop_at_step=9")
    (wheel,) = Path("demo/vendor").iterdir()
    shell(*PIP, "install", "--no-deps", "--target", "elsewhere", wheel).ok()
    assert files_in("elsewhere/samestep").keys() == files_in(site / "samestep").keys()
    assert "fsdp" in in_project(Path("elsewhere").resolve(), "train_fsdp", "--output_dir=run")
    in_project(site, "infer_cpu", "--output_dir=run")
    assert series("run", "eval/accuracy")[-1] > 0.7 and not Path("demo/.venv").exists()
    assert Path("run/predictions.csv").read_text().count("\n") == 1 + 297


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--task=forecast"], ["--task=forecast", "--with-trainer"]])
def test_a_new_project_with_a_tasks_file_is_that_task(site, options):
    samestep(site, "new", "demo", *options).ok()
    in_project(site if len(options) == 1 else "", "train_cpu", *SHORT, "--output_dir=new")
    shell(sys.executable, ROOT / "cpu_train.py", *SHORT, "--output_dir=clone").ok()
    assert difference("new", "clone") == 0


@pytest.mark.slow
def test_each_tasks_file_runs_as_a_projects_program(site):
    for task in TASKS:
        samestep(site, "new", task, "--task", task).ok()
    names = {task: trainer.__name__ for task, trainer in TASKS.items()}
    for task, name in names.items():
        assert Path(task, "train.py").read_text().endswith(f" {name}.main()\n")
    code = (
        f"import runpy\nfor task, name in {names}.items(): runpy.run_path(task + '/train.py')[name]"
    )
    shell(sys.executable, "-c", code, PYTHONPATH=site).ok()


@pytest.mark.sweep
def test_a_new_project_sets_itself_up_on_another_machine(site):
    demo = Path("My Démo").resolve()
    samestep(site, "new", "first").ok()
    shutil.move("first", demo)
    venv.create("bare", with_pip=True)
    bare = dict(PYTHON=Path("bare/bin/python").resolve(), timeout=390)
    outcome = shell("sh", demo / "scripts/run_train_ddp.sh", *SHORT, **bare).ok()
    assert "Installing into" in outcome.output and "eval/accuracy" in outcome.output
    assert not list(demo.glob(".venv/lib/*/site-packages/deepspeed"))
    flags = [*SHORT, "--loggers", "tensorboard", "--output_dir", "board"]
    outcome = shell("sh", demo / "scripts/run_train_cpu.sh", *flags, PYTHON=None).ok()
    assert ": tensorboard" in outcome.output and list(Path("board/tensorboard").iterdir())

    shell(sys.executable, demo / "scripts/install.py", "transformers").ok()
    installed = {path.name for path in demo.glob(".venv/lib/*/site-packages/*")}
    assert "transformers" in installed and "datasets" not in installed
    shell(sys.executable, demo / "scripts/install.py", "absent").refused("neither an extra")
    shell(demo / ".venv/bin/python", "-m", "pip", "install", demo).ok()
    shutil.rmtree(demo)


def would_install(requirement, **environment):
    flags = ["--dry-run", "--no-index", "--report", "report.json"]
    shell(*PIP, "install", *flags, requirement, **environment).ok()
    report = json.loads(Path("report.json").read_bytes())
    return [each["metadata"]["name"] for each in report["install"]]


@pytest.mark.slow
@pytest.mark.oldest
def test_installing_changes_no_package_that_is_there(wheel):
    assert would_install(f"{wheel}[{','.join(EXTRAS)}]") == [PROJECT["name"]]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.9.0a0+50eac811a6.nv25.9", "2.13.0a0+abc.nv26.7"])
def test_installing_keeps_the_torch_of_an_nvidia_container(wheel, version):
    record = Path(f"container/torch-{version}.dist-info").resolve()
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
    assert would_install(wheel, PYTHONPATH=record.parent) == [PROJECT["name"]]


@pytest.mark.quick
def test_each_lower_bound_is_the_version_that_the_oldest_tests_run_on():
    lines = (ROOT / "constraints-oldest.txt").read_text().splitlines()
    oldest = dict(line.split("==") for line in lines if not line.startswith("#"))
    extras = [each for extra in EXTRAS for each in PROJECT["optional-dependencies"][extra]]
    for requirement in map(Requirement, PROJECT["dependencies"] + extras):
        if requirement.name != "torch":  # whose bound is an alpha, for NVIDIA's builds
            assert f">={oldest[requirement.name]}" in map(str, requirement.specifier)


def test_an_interpreter_is_used_as_it_is_if_it_has_what_the_run_imports():
    venv.create("cluster")
    (packages,) = Path("cluster").glob("lib/*/site-packages")

    def is_ready(*added, **environment):
        for name in added:
            (packages / f"{name}.py").touch()
        return shell("cluster/bin/python", ROOT / "scripts/install.py", "--is-ready", **environment)

    is_ready("torch", "numpy", "safetensors", "tqdm", "yaml").refused("jsonargparse", "pip install")
    is_ready("jsonargparse", ENTRY="mine.py").ok()
    is_ready().refused("lacks pandas")
    is_ready("pandas").ok()
