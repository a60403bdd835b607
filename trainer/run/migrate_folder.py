"""Finish what a killed launch of format 2 left half done, so that the folder is in today's form."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from ..checkpoint.format import folder_name
from ..checkpoint.manifest import MANIFEST, listed_files
from ..store import tree
from ..store.path import Location, StorePath


def needs_migration(folder: Location) -> bool:
    if isinstance(folder, Path):
        return (folder / ".replacing").is_dir() or any(folder.glob("checkpoints/.earlier-*"))
    names = (folder / "checkpoints").files()
    return ".replacing" in names or any("/.earlier-" in name for name in names)


def migrate_folder(folder: Location) -> None:
    """Under the folder's lock."""
    if not needs_migration(folder):
        return
    if isinstance(folder, StorePath):
        _finish_overwriting(folder)
        _undo_second_saves(folder / "checkpoints")
    elif (folder / ".replacing").is_dir():  # It held an old run's files while they were moved.
        tree.move(folder / ".replacing", folder)


def _finish_overwriting(folder: StorePath) -> None:
    """The old run stayed in place until the new run's first checkpoint had its manifest."""
    root = folder / "checkpoints"
    with suppress(FileNotFoundError):
        record = json.loads((root / ".replacing").read_bytes())
        manifest = (root / folder_name(record["step"]) / MANIFEST).read_bytes()
        if hashlib.sha256(manifest).hexdigest() != record["manifest"]:
            for name in record["files"]:
                (folder / name).unlink()
            for name in (root / ".incoming").files():
                (root / ".incoming" / name).copy_to(folder / name)
    (root / ".replacing").unlink()
    tree.remove(root / ".incoming")


def _undo_second_saves(root: StorePath) -> None:
    """While a step was saved again, `.earlier-SHA256` held each file that was being replaced."""
    for path in root.glob("step-*/.earlier-*"):
        for name, listed in listed_files(path.parent).items():
            if path.name == f".earlier-{listed['sha256']}":
                path.copy_to(path.parent / name)
        path.unlink()
