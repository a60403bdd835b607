"""Local folders that a machine's ranks share, and that go when the last of them has done."""

import fcntl
import hashlib
import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from ..errors import TrainerError

_in_use: "weakref.WeakValueDictionary[Path, Scratch]" = weakref.WeakValueDictionary()
"""This process's folders. An entry goes with the last reference to it."""
_kept_until_exit: set["Scratch"] = set()


class Scratch:
    """Keep this object for as long as you need `path`. `scratch_for` makes one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.before_deleting = ExitStack()
        """Its callbacks run when this process is done with the folder, which still exists."""
        with locked(path.parent / ".lock"):
            path.mkdir(exist_ok=True)
            users = (path / ".users").open("a+")
            fcntl.flock(users, fcntl.LOCK_SH)  # Each process that uses the folder holds this.
            _in_use[path] = self
            _delete_abandoned(path.parent)
        weakref.finalize(self, _leave, path, users, self.before_deleting, os.getpid())

    def keep_until_exit(self) -> None:
        """For a folder whose path a program may go on using after the run."""
        _kept_until_exit.add(self)


def scratch_for(*key: object) -> Scratch:
    """Processes that give the same key get the same folder."""
    path = local_root() / "scratch" / digest(*key)
    return _in_use.get(path) or Scratch(path)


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


def _leave(path: Path, users: IO[str], before_deleting: ExitStack, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # A forked loader worker has a copy of the object.
        return
    before_deleting.close()
    with suppress(OSError, TrainerError), users, locked(path.parent / ".lock"):
        _delete_if_unused(path, users)


def _delete_abandoned(root: Path) -> None:
    """Delete the folders that killed launches have left."""
    for path in set(root.glob("[!.]*")) - set(_in_use):
        with suppress(OSError), (path / ".users").open("a+") as users:
            _delete_if_unused(path, users)


def _delete_if_unused(path: Path, users: IO[str]) -> None:
    fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
    shutil.rmtree(path, ignore_errors=True)
