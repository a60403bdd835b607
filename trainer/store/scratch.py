"""Local folders that a machine's ranks share, and that go when the last of them has done."""

import fcntl
import hashlib
import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

from ..errors import TrainerError

_in_use: "weakref.WeakValueDictionary[Path, Scratch]" = weakref.WeakValueDictionary()


class Scratch:
    """Keep this object for as long as you need `path`. `scratch_for` makes one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with locked(path.parent / ".lock"):
            path.mkdir(exist_ok=True)
            users = (path / ".users").open("a+")
            fcntl.flock(users, fcntl.LOCK_SH)
            _in_use[path] = self
            for left in set(path.parent.glob("[!.]*")) - set(_in_use):  # by a killed launch
                with suppress(OSError), (left / ".users").open("a+") as others:
                    _delete_if_unused(left, others)
        weakref.finalize(self, _leave, path, users, os.getpid())


def scratch_for(*key: object) -> Scratch:
    """Processes that give the same key get the same folder."""
    path = local_root() / "scratch" / digest(*key)
    return _in_use.get(path) or Scratch(path)


@cache
def kept_scratch_for(*key: object) -> Scratch:
    """One that lasts until this process ends."""
    return scratch_for(*key)


def local_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "samestep")
    return Path(os.environ.get("SAMESTEP_CACHE") or default).expanduser().absolute()


def digest(*key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the other processes of this machine."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.open("w")
        fcntl.lockf(lock, fcntl.LOCK_EX)
    except OSError as error:
        raise TrainerError(
            f"Cannot keep a store's files in {path.parent}: {error.strerror}. Set SAMESTEP_CACHE "
            "to a folder on a local disk."
        ) from None
    with lock:
        yield


def _leave(path: Path, users: IO[str], owner: int) -> None:
    if os.getpid() == owner:  # and not a loader worker, which has a copy of this object
        with suppress(OSError, TrainerError), users, locked(path.parent / ".lock"):
            _delete_if_unused(path, users)


def _delete_if_unused(path: Path, users: IO[str]) -> None:
    fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
    shutil.rmtree(path, ignore_errors=True)
