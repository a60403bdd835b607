"""Lay out the wheel: trainer/ becomes samestep, with the rest of the template inside it."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TEMPLATE = (
    *("tasks/**/*", "networks/**/*", "utils/**/*", "configs/**/*", "scripts/*", "tests/**/*"),
    *("docs/**/*", "benchmarks/*.py", ".vscode/*", ".ci/*", ".github/**/*", "*_train.py"),
    *("raw_data/README.md", "raw_data/jfk_weather.csv", "preprocess.py", "*.md", "LICENSE"),
    *("pyproject.toml", "constraints.txt", ".gitignore", ".pre-commit-config.yaml"),
)


class TemplateHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        for path in (root / "trainer").glob("*.*"):
            build_data["force_include"][str(path)] = f"samestep/{path.name}"
        for path in (path for pattern in TEMPLATE for path in root.glob(pattern)):
            if path.is_file() and "__pycache__" not in path.parts:
                inside = path.relative_to(root).as_posix()
                build_data["force_include"][str(path)] = f"samestep/_template/{inside}"
