"""A run's checkpoints/ in a store, which cannot rename. Each rank uploads its own files."""

from collections.abc import Callable
from pathlib import Path

from ..store import tree
from ..store.mirror import Mirror
from ..store.path import StorePath
from .directory import CheckpointDirectory
from .format import folder_name
from .manifest import MANIFEST, Files


class StoreDirectory(CheckpointDirectory):
    root: StorePath

    def __init__(self, mirror: Mirror, confirm_lease: Callable[[], None]) -> None:
        super().__init__(mirror.remote / "checkpoints")
        self._mirror = mirror
        self._confirm_lease = confirm_lease

    def begin(self, step: int) -> Files:
        self._confirm_lease()
        self._mirror.push(only="run.json")  # This marks all that follows as a run's.
        return super().begin(step)

    def send(self, step: int, written: Files, earlier: Files) -> Files:
        sent = super().send(step, written, earlier)
        self.abandon(step)
        # run.json goes last, as it says whether the final weights are there.
        self._mirror.push(last="run.json")
        return sent

    def commit(self, step: int, state: str, files: Files, earlier: Files) -> None:
        self._confirm_lease()
        super().commit(step, state, files, earlier)

    def staging(self, step: int) -> Path:
        path = self._mirror.path / f".partial-upload-{self._mirror.world.rank}"
        path.mkdir(exist_ok=True)
        return path

    def remove(self, step: int) -> None:
        self._mark(step)
        (self.root / folder_name(step) / MANIFEST).unlink()
        tree.remove(self.root / folder_name(step))
        self._unmark(step, {})

    def _mark(self, step: int) -> None:
        self._mark_of(step).write_bytes(b"")

    def _unmark(self, step: int, earlier: Files) -> None:
        self._mark_of(step).unlink()

    def _target(self, step: int, earlier: Files) -> StorePath:
        return self.root / folder_name(step)

    def _put(self, staged: Path, target: StorePath) -> None:
        target.upload(staged)
