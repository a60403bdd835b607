"""The files that a task keeps with its run, in the folder task/."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trainer import replacing


@dataclass
class RunFiles:
    """What inference needs is kept here, because the training file or the hub may go away."""

    folder: Path
    is_writer: bool
    """True on one rank."""

    def keep(self, name: str, write: Callable[[Path], object]) -> None:
        """Call `write(path)` for a file or a folder that the run does not have yet."""
        path = self.folder / name
        if self.is_writer and not path.exists():
            self.folder.mkdir(exist_ok=True)
            with replacing(path) as unfinished:
                write(unfinished)
