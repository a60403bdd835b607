"""A run's checkpoints/, on a disk that all ranks share. A rename commits each save."""

import shutil
import time
from pathlib import Path
from typing import Any

from ..messages import notify
from ..store.atomic import delete, partial_path
from .format import folder_name, list_steps, remove, seal

Files = dict[str, Any]
"""As in a manifest: each file's size and checksum, by its name."""


class CheckpointDirectory:
    """A save is `begin`, then `send` on every rank, then `commit`. Rank 0 calls all the others."""

    def __init__(self, root: Any) -> None:
        self.root = root

    def steps(self) -> list[int]:
        return list_steps(self.root)

    def tidy(self, damaged: list[Any]) -> None:
        """Clear what a killed save has left, and set these checkpoints aside."""
        for leftover in self.root.glob(".partial-*"):
            delete(leftover)
        for path in damaged:
            notify(f"Set aside as {path.rename(path.with_name(damaged_name(path.name)))}.")

    def begin(self, step: int) -> Files:
        """Returns the files of an earlier save of this step, if `send` must mind them."""
        self.staging(step).mkdir(parents=True, exist_ok=True)
        return {}

    def staging(self, step: int) -> Path:
        """Where this rank writes its files."""
        return partial_path(self.root / folder_name(step))

    def send(self, step: int, written: Files, earlier: Files) -> None:
        """Here, they are already where rank 0 sees them."""

    def commit(self, step: int, state: str, files: Files, earlier: Files) -> None:
        seal(self.staging(step), self.root / folder_name(step), state, files)

    def abandon(self, step: int) -> None:
        """On every rank: delete what it has staged."""
        shutil.rmtree(self.staging(step), ignore_errors=True)

    def remove(self, step: int) -> None:
        remove(self.root / folder_name(step))


def damaged_name(name: str) -> str:
    return f"damaged-{name}-{time.time_ns()}"
