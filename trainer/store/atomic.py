"""Files and folders that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from ..errors import TrainerError

DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CannotWrite(TrainerError):
    """The disk is full, or the folder is read-only."""


def partial_path(path: Path) -> Path:
    """Where `path` is written until it is whole."""
    return path.with_name(f".partial-{path.name}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a file or make a folder, which takes `path`'s name once it is whole.

    If nothing is put there, `path` stays as it was.
    """
    # A name of its own, as another process may be writing the same file.
    unfinished = path.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")
    try:
        yield unfinished
        if unfinished.exists():
            commit(unfinished, path)
    except OSError as error:
        if error.errno in DISK_IS_FULL or str(unfinished) in str(error):
            raise CannotWrite(f"Cannot write {path}: {error.strerror}.") from None
        raise
    except SafetensorError as error:  # which has the system's number only in its text
        if any(f"os error {number})" in str(error) for number in DISK_IS_FULL):
            raise CannotWrite(f"Cannot write {path}: {error}") from None
        raise
    finally:
        with suppress(OSError):
            delete(unfinished)


def commit(unfinished: Path, path: Path) -> None:
    """Give a finished file or folder its name, in a way that survives a power cut."""
    sync(unfinished)
    earlier = path.with_name(f".earlier-{path.name}")
    if unfinished.is_dir() and path.exists():  # a rename replaces only an empty folder
        delete(earlier)
        path.rename(earlier)
    unfinished.replace(path)
    sync(path.parent)
    if earlier.exists():
        discard(earlier)


def discard(path: Path) -> None:
    """Take the name away first, so that a half-deleted folder is never seen."""
    doomed = path.with_name(f".removing-{path.name}")
    delete(doomed)
    delete(path.rename(doomed))


def repair(folder: Path) -> None:
    """Clear up after a `commit` or a `discard` that was killed half way."""
    for earlier in folder.glob(".earlier-*"):
        path = earlier.with_name(earlier.name.removeprefix(".earlier-"))
        if path.exists():
            discard(earlier)
        else:
            earlier.rename(path)
    for doomed in folder.glob(".removing-*"):
        delete(doomed)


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
