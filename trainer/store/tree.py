"""What a run's life cycle does to files and folders, alike on a disk and in a store.

On a disk each of these happens whole or not at all. In a store that holds for each object, and a
caller that must survive a kill writes a mark first.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from .atomic import CannotWrite, discard, replacing
from .path import Location, StorePath

_OBJECTS_AT_ONCE = 16


def names_in(folder: Location) -> list[str]:
    """Of the files and folders directly inside, hidden ones too."""
    if isinstance(folder, StorePath):
        return sorted({name.partition("/")[0] for name in folder.files()})
    return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []


def files_in(folder: Location) -> list[str]:
    """The names of all files below."""
    if isinstance(folder, StorePath):
        return sorted(folder.files())
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir())


def require_writable(folder: Location) -> None:
    """Before work that must not end half way. A folder that is not there yet passes."""
    if isinstance(folder, Path) and folder.is_dir() and not os.access(folder, os.W_OK):
        raise CannotWrite(
            f"Cannot write in {folder}: it is read-only. Allow that, or use another --output_dir."
        )


def write(path: Location, content: bytes) -> None:
    if isinstance(path, StorePath):
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as unfinished:
        unfinished.write_bytes(content)


def move(source: Location, target: Location) -> None:
    """A folder joins what is at `target` already, so a move that was cut short can be repeated."""
    if isinstance(source, StorePath):
        assert isinstance(target, StorePath)

        def move_object(path: StorePath) -> None:
            path.copy_to(replace(target, url=target.url + path.url.removeprefix(source.url)))
            path.unlink()

        with ThreadPoolExecutor(_OBJECTS_AT_ONCE) as pool:
            list(pool.map(move_object, _objects_of(source)))
        return
    assert isinstance(target, Path)
    if source.is_dir() and target.is_dir():
        for name in names_in(source):
            move(source / name, target / name)
        remove(source)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)  # This is a rename, unless a link leads to another disk.


def remove(path: Location) -> None:
    """A file or a folder, if there is one."""
    if isinstance(path, StorePath):
        for each in _objects_of(path):
            each.unlink()
    elif path.exists():
        discard(path)


def _objects_of(path: StorePath) -> list[StorePath]:
    if names := path.files():
        return [path / name for name in names]
    return [path] if path.is_file() else []
