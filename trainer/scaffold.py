"""`samestep new DIR`: write a working copy of the template."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

from . import __version__


def main() -> None:
    parser = argparse.ArgumentParser(prog="samestep", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="new")
    new = commands.add_parser("new", help="write a working copy of the template")
    new.add_argument("folder", type=Path, help="a new or empty folder")
    folder = parser.parse_args().folder

    library = Path(__file__).parent
    if not (library / "_template").is_dir():
        sys.exit(
            "Error: this samestep was not installed from a wheel, so it has no template to copy."
        )
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        sys.exit(f"Error: {folder} is not an empty folder. Name a new one.")
    ignored = shutil.ignore_patterns("__pycache__", "_template")
    try:
        shutil.copytree(library / "_template", folder, ignore=ignored, dirs_exist_ok=True)
        shutil.copytree(library, folder / "trainer", ignore=ignored)
    except OSError as error:
        sys.exit(f"Error: cannot write {folder}: {error}")
    print(f"Wrote {folder}. To train: sh {shlex.quote(str(folder / 'scripts/run_train_ddp.sh'))}")
