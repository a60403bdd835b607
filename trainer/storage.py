"""Files and folders that appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import TrainerError


def partial_path(path: Path) -> Path:
    """Where `path` is written until it is whole."""
    return path.with_name(f".partial-{path.name}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a file or make a folder, which takes `path`'s name once it is whole.

    If nothing is put there, `path` stays as it was.
    """
    unfinished = partial_path(path)
    try:
        delete(unfinished)
        yield unfinished
        if unfinished.exists():
            commit(unfinished, path)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if is_full or str(unfinished) in str(error):
            raise TrainerError(f"Cannot write {path}: {error.strerror}.") from None
        raise
    finally:
        with suppress(OSError):
            delete(unfinished)


def commit(unfinished: Path, path: Path) -> None:
    """Give a finished file or folder its name, in a way that survives a power cut."""
    sync(unfinished)
    if unfinished.is_dir():  # a rename replaces only an empty folder
        delete(path)
    unfinished.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
