"""`samestep new DIR`: write a small project that trains as it is."""

import json
import os
import re
import shlex
import shutil
import unicodedata
from pathlib import Path
from string import Template

from ..errors import TrainerError
from .installed import PACKAGE, requirements, write_wheel

_TEMPLATE = PACKAGE / "_template"
_BESIDE_THE_TRAINER = ("tasks", "networks", "utils", "examples", "raw_data")
"""In the wheel these lie inside the package, and in a clone beside trainer/."""
TASKS = ("forecast", "classify", "pretrain", "finetune", "preference", "grpo", "speech")
_PRETRAINED_MODEL = "--pretrained_model MODEL"
_NEEDED_FLAGS = {
    "classify": "--train_data FILE",
    "pretrain": "--train_data FILE",
    "finetune": f"{_PRETRAINED_MODEL} --train_data FILE",
    "preference": f"{_PRETRAINED_MODEL} --train_data FILE",
    "grpo": f"{_PRETRAINED_MODEL} --train_data FILE",
    "speech": f"{_PRETRAINED_MODEL} --train_data FOLDER",
}
_NEEDED_EXTRA = {"finetune": "hf", "preference": "hf", "grpo": "hf", "speech": "speech"}


def write_project(folder: Path, task: str | None, has_trainer: bool) -> None:
    if not _TEMPLATE.is_dir():
        raise TrainerError("This samestep was not installed from a wheel, so it has no template.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise TrainerError(f"{folder} is not an empty folder. Name a new one.")
    project = _Project(folder, task, has_trainer)
    try:
        project.write()
    except OSError as error:
        raise TrainerError(f"Cannot write {folder}: {error}") from None
    print(f"Wrote the project {project.name}. Its trainer is train.py. To train:")
    print(f"  cd {shlex.quote(str(folder))}\n  sh scripts/run_train_ddp.sh{project.needed_flags}")


class _Project:
    def __init__(self, folder: Path, task: str | None, has_trainer: bool) -> None:
        self.folder, self.task, self.has_trainer = folder, task, has_trainer
        self.title = Path(os.path.abspath(folder)).name
        self.name = _project_name(self.title)
        self.needed_flags = f" {_NEEDED_FLAGS[task]}" if task in _NEEDED_FLAGS else ""
        self.library = "trainer" if has_trainer else "samestep"

    def write(self) -> None:
        compiled = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_TEMPLATE / "scripts", self.folder / "scripts", ignore=compiled)
        dependencies, extras = requirements()
        if self.has_trainer:
            self._copy_library()
        else:
            wheel = write_wheel(self.folder / "vendor")
            dependencies = [f"samestep @ {{root:uri}}/vendor/{wheel.name}"]
        dependencies += extras.get(_NEEDED_EXTRA.get(self.task or "", ""), [])
        self._write_code("train.py", self._program())
        self._write(".gitignore", _read("gitignore"))
        self._write("config.yaml", _read("config.yaml"))
        self._write(".vscode/launch.json", self._debug_configurations())
        self._write_from_template(
            "pyproject.toml.in",
            name=self.name,
            dependencies=json.dumps(dependencies, indent=4),
            extras="\n".join(f"{name} = {json.dumps(each)}" for name, each in extras.items()),
        )
        self._write_from_template(
            "README.md",
            title=self.title,
            data=self.needed_flags,
            predict_data=" --predict_data FILE" if self.task else "",
            library=f"`{'trainer' if self.has_trainer else 'vendor'}/` holds samestep itself",
        )

    def _program(self) -> str:
        if not self.task:
            return re.sub("^from trainer", "from samestep", _read("train.py"), flags=re.M)
        code = (PACKAGE / "tasks" / f"{self.task}.py").read_text("utf-8")
        code = re.sub(r"^( *from )\. ", r"\1samestep.tasks ", code, flags=re.M)
        code = re.sub(r"^( *from )\.(?=\w)", r"\1samestep.tasks.", code, flags=re.M)
        (name,) = re.findall(rf"^class ({self.task})\(", code, flags=re.M | re.I)
        return f'{code}\n\nif __name__ == "__main__":\n    {name}.main()\n'

    def _debug_configurations(self) -> str:
        text = _read(".vscode/launch.json").replace("trainer.launch", f"{self.library}.launch")
        flags = "".join(f', "{word}"' for word in self.needed_flags.split())
        text = text.replace('"--overwrite"', f'"--overwrite"{flags}')
        if self.task:
            text = text.replace('"predict"]', '"predict", "--predict_data", "FILE"]')
        return text

    def _copy_library(self) -> None:
        for path in PACKAGE.rglob("*"):
            name = path.relative_to(PACKAGE)
            top = name.parts[0]
            if path.is_dir() or top in ("_template", "examples") or "__pycache__" in name.parts:
                continue
            if top not in _BESIDE_THE_TRAINER:
                self._write_code(f"trainer/{name}", path.read_text("utf-8"))
            elif self.task:
                self._write_code(str(name), path.read_text("utf-8"))

    def _write_code(self, name: str, code: str) -> None:
        """`code` has the imports of the wheel."""
        if self.has_trainer:
            packages = "|".join(_BESIDE_THE_TRAINER)
            code = re.sub(rf"^( *from )samestep\.({packages})\b", r"\1\2", code, flags=re.M)
            code = re.sub(r"^( *from )samestep\b", r"\1trainer", code, flags=re.M)
        self._write(name, code)

    def _write_from_template(self, source: str, **values: str) -> None:
        self._write(source.removesuffix(".in"), Template(_read(source)).substitute(values))

    def _write(self, name: str, text: str) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", errors="replace")  # A folder's name need not be UTF-8.


def _read(name: str) -> str:
    return (_TEMPLATE / name).read_text("utf-8")


def _project_name(title: str) -> str:
    """What pyproject.toml allows: ASCII letters and digits, with hyphens between them."""
    letters = unicodedata.normalize("NFKD", title.casefold())
    unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
    name = "-".join(re.findall("[a-z0-9]+", unaccented.lower()))
    return "my-project" if name in ("", "samestep") else name
