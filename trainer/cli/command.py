"""The `samestep` command. In a clone, it is `python -m trainer`."""

import argparse
import sys
from pathlib import Path

from ..errors import TrainerError
from ..store.session import store_session
from ..version import __version__
from .compare import compare
from .scaffold import TASKS, write_project


def main() -> None:
    options = _parser().parse_args()
    try:
        if options.command == "new":
            write_project(options.folder, options.task, options.with_trainer)
        else:
            with store_session():
                compare(options.runs[0], options.runs[1], options.picture)
    except TrainerError as error:
        sys.exit(f"Error: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="samestep")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    new = commands.add_parser("new", help="write a small project that trains as it is")
    new.add_argument("folder", type=Path, help="a new or empty folder")
    new.add_argument("--task", choices=TASKS, help="begin with this task's file as train.py")
    new.add_argument(
        "--with-trainer", action="store_true", help="add the library's source, as trainer/"
    )

    both = commands.add_parser("compare", help="show how two runs differ, and from which step")
    both.add_argument("runs", nargs=2, metavar="RUN", help="a run's folder or URL")
    both.add_argument(
        "--picture", type=Path, default=Path("compare.png"), help="default: compare.png"
    )
    return parser
