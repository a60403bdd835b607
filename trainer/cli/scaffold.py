"""`samestep new DIR`: write a working copy of the template, named after its folder."""

import argparse
import os
import re
import shlex
import shutil
import sys
import unicodedata
from importlib import import_module
from pathlib import Path


def main() -> None:
    library = import_module(__name__.partition(".")[0])
    parser = argparse.ArgumentParser(prog="samestep", description=__doc__)
    parser.add_argument("--version", action="version", version=library.__version__)
    commands = parser.add_subparsers(required=True, metavar="new")
    new = commands.add_parser("new", help="write a working copy of the template")
    new.add_argument("folder", type=Path, help="a new or empty folder")
    folder = parser.parse_args().folder

    template = Path(library.__path__[0], "_template")
    if not template.is_dir():
        sys.exit(
            "Error: this samestep was not installed from a wheel, so it has no template to copy."
        )
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        sys.exit(f"Error: {folder} is not an empty folder. Name a new one.")
    title = Path(os.path.abspath(folder)).name
    name = _project_name(title)
    ignored = shutil.ignore_patterns("__pycache__")
    try:
        shutil.copytree(template, folder, ignore=ignored, dirs_exist_ok=True)
        _replace_line(folder / "pyproject.toml", "name = ", f'"{name}"')
        _replace_line(folder / "README.md", "# ", title)
    except OSError as error:
        sys.exit(f"Error: cannot write {folder}: {error}")
    script = shlex.quote(str(folder / "scripts/run_train_ddp.sh"))
    print(f"Wrote the project {name} in {folder}. To train: sh {script}")


def _project_name(title: str) -> str:
    """What pyproject.toml allows: ASCII letters and digits, with hyphens between them."""
    letters = unicodedata.normalize("NFKD", title.casefold())
    unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return "-".join(re.findall("[a-z0-9]+", unaccented.lower())) or "my-project"


def _replace_line(path: Path, start: str, rest: str) -> None:
    """In the first line that begins with `start`, put `rest` after it."""
    text = path.read_text("utf-8")
    text = re.sub(f"^{start}.*", lambda _: start + rest, text, count=1, flags=re.M)
    path.write_text(text, "utf-8", errors="replace")  # a folder's name need not be UTF-8
