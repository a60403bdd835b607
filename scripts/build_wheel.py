"""Lay out the wheel, whose only top-level name is samestep.

samestep/                          trainer/
samestep/tasks/, networks/ ...     the other packages, importing each other by these names
samestep/_template/                template/ and the launch scripts, for `samestep new`
"""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGES = ("trainer", "tasks", "networks", "utils", "examples")
DEFAULT_DATA = "raw_data/jfk_weather.csv"  # the forecast looks for it beside tasks/
IMPORTABLE = (*(f"{package}/**/*" for package in PACKAGES), DEFAULT_DATA)
TEMPLATE = ("template/**/*", "scripts/run_*.sh", "scripts/common.sh", "scripts/install.py")


class TemplateHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        self.staging = tempfile.TemporaryDirectory()
        package = Path(self.staging.name)
        for name in find_files(root, IMPORTABLE):
            path = copy(root / name, package / name.removeprefix("trainer/"))
            if path.suffix == ".py":
                path.write_text(import_from_samestep(path.read_text("utf-8"), name), "utf-8")
        for name in find_files(root, TEMPLATE):
            copy(root / name, package / "_template" / name.removeprefix("template/"))
        build_data["force_include"][str(package)] = "samestep"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()


def find_files(root: Path, patterns: tuple[str, ...]) -> list[str]:
    paths = (path for pattern in patterns for path in root.glob(pattern) if path.is_file())
    return [path.relative_to(root).as_posix() for path in paths if "__pycache__" not in path.parts]


def copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, target))


def import_from_samestep(code: str, file_name: str) -> str:
    """`from utils.plots import` becomes `from samestep.utils.plots import`, and so on.

    Aliases in sys.modules would do too, but would hide a user's own `utils` or `tasks`.
    """
    names = "|".join(PACKAGES)
    if plain := re.search(rf"^ *(import ({names})\b.*)", code, re.M):
        raise ValueError(f"{file_name}: for the wheel, write `{plain[1]}` as `from ... import`.")
    code = re.sub(r"^( *from )trainer\b(?=\S* import )", r"\1samestep", code, flags=re.M)
    return re.sub(rf"^( *from )({names})\b(?=\S* import )", r"\1samestep.\2", code, flags=re.M)
