"""A run's checkpoints/ in a store. Each rank uploads its own files, and the manifest goes last."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from ..messages import notice, notify
from ..store.mirror import Mirror
from ..store.path import StorePath
from .directory import CheckpointDirectory, Files, damaged_name
from .format import folder_name, manifest_for
from .store_reading import (
    REPLACING,
    StoredCheckpoint,
    earlier_name,
    manifest_checksum,
    replaced_files,
    steps_in,
)


class StoreDirectory(CheckpointDirectory):
    root: StorePath

    def __init__(self, mirror: Mirror, confirm_lease: Callable[[], None]) -> None:
        super().__init__(mirror.remote / "checkpoints")
        self._mirror = mirror
        self._confirm_lease = confirm_lease
        self._incoming = self.root / ".incoming"
        self.old_run: list[str] | None = None
        """With --overwrite, its files, which stay until the first save is committed."""

    def steps(self) -> list[int]:
        return steps_in(self.root) if self.old_run is None else []

    def recover(self) -> None:
        """Finish or undo what a killed launch had begun."""
        self._finish_overwriting()
        names = self.root.files().keys()
        for folder in sorted({name.partition("/")[0] for name in names}):
            if not re.fullmatch(r"step-\d{8,}", folder):
                continue
            if f"{folder}/manifest.json" not in names:
                _delete(self.root / folder)
                notice(f"cleared {self.root / folder}, as its upload was cut short.")
            elif any(name.startswith(f"{folder}/.earlier-") for name in names):
                _undo_second_save(self.root / folder)
        for name in ("checkpoints", "model.safetensors", "export"):
            (self.root.parent / name).abort_uploads()

    def tidy(self, damaged: list[StorePath]) -> None:
        for found in damaged:
            path = self.root / found.name  # From the root, whose writes the lease guards.
            aside = path.with_name(damaged_name(path.name))
            for name in path.files():
                (path / name).copy_to(aside / name)
            _delete(path)
            notify(f"Set aside as {aside}.")

    def begin(self, step: int) -> Files:
        self._confirm_lease()
        folder = self.root / folder_name(step)
        if self.old_run is None:
            self._mirror.push(only="run.json")  # This marks all that follows as a run's.
        else:
            this_step = f"checkpoints/{folder.name}/"
            old = [name for name in self.old_run if not name.startswith(this_step)]
            record = {"step": step, "manifest": manifest_checksum(self.root, step), "files": old}
            (self.root / REPLACING).write_bytes(json.dumps(record).encode())
        earlier = StoredCheckpoint(folder).listed_files()
        if earlier:
            (folder / "state.json").copy_to(folder / earlier_name(earlier["state.json"]))
        return earlier

    def staging(self, step: int) -> Path:
        path = self._mirror.path / f".upload-{self._mirror.world.rank}"
        path.mkdir(exist_ok=True)
        return path

    def send(self, step: int, written: Files, earlier: Files) -> None:
        folder = self.root / folder_name(step)
        for name, listed in written.items():
            if listed != earlier.get(name):  # an evaluation seldom changes a tensor
                if name in earlier:
                    (folder / name).copy_to(folder / earlier_name(earlier[name]))
                (folder / name).upload(self.staging(step) / name)
        self.abandon(step)
        # run.json goes last, as it says whether the final weights are there.
        self._mirror.push(last="run.json", to=None if self.old_run is None else self._incoming)
        if not self._mirror.world.is_main:  # by the next save, `commit` has deleted it
            self.old_run = None

    def commit(self, step: int, state: str, files: Files, earlier: Files) -> None:
        self._confirm_lease()
        folder = self.root / folder_name(step)
        (folder / "state.json").write_bytes(state.encode())
        (folder / "manifest.json").write_bytes(manifest_for(state, files))
        if earlier:
            _delete_unlisted(folder, {*files, "state.json"})
        if self.old_run is not None:
            self._finish_overwriting()
            self.old_run = None

    def remove(self, step: int) -> None:
        _delete(self.root / folder_name(step))

    def _finish_overwriting(self) -> None:
        """Replace the old run, or keep it if the new one has no checkpoint. Safe to repeat."""
        old = replaced_files(self.root)
        if old is not None:
            for name in old:
                (self.root.parent / name).unlink()
            for name in self._incoming.files():
                (self._incoming / name).copy_to(self.root.parent / name)
        (self.root / REPLACING).unlink()
        _delete(self._incoming)


def _delete(folder: StorePath) -> None:
    """The manifest first, so that what a kill leaves is not taken for damage."""
    for name in sorted(folder.files(), key=lambda name: name != "manifest.json"):
        (folder / name).unlink()


def _undo_second_save(folder: StorePath) -> None:
    files = folder.files()
    listed = StoredCheckpoint(folder).listed_files()
    for name, entry in listed.items():
        kept = files.get(earlier_name(entry))
        if kept and kept.size == entry["size"]:
            (folder / earlier_name(entry)).copy_to(folder / name)
    if listed:
        _delete_unlisted(folder, set(listed))


def _delete_unlisted(folder: StorePath, listed: set[str]) -> None:
    # In this order the .earlier files go last, so the next launch sees that work is left.
    for name in sorted(folder.files().keys() - listed - {"manifest.json"}, reverse=True):
        (folder / name).unlink()
