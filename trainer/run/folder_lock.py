"""The lock that keeps a second launch out of a run's folder on a disk.

It belongs to the open file and not to the process. So it also stops a second run in the same
process, and it holds when other code opens and closes the file, as a copy of the folder does.
"""

import errno
import fcntl
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from ..errors import TrainerError
from ..messages import warn

_F_OFD_SETLK = 37  # Linux's number, which not every build of Python has a name for

_open_files: set[FileIO] = set()
"""The lock files that this process has open now. Only the fork hook reads this."""


def _close_in_child() -> None:
    """A forked loader worker shares the open files, and would hold the lock after a kill."""
    while _open_files:
        _open_files.pop().close()


os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def folder_lock(folder: Path) -> Iterator[bool]:
    """Yields whether the folder is locked, as some file systems have no locks."""
    try:
        file = FileIO(folder / ".lock", "w")
    except OSError as error:
        raise TrainerError(
            f"Cannot write in {folder}: {error.strerror}. Choose another --output_dir. To go on "
            "with a run that is there, name it with --resume_from."
        ) from None
    _open_files.add(file)
    try:
        yield _acquire(file, folder)
    finally:
        if not file.closed:  # It is closed in a forked child, which must not unlock it.
            # Closing is not enough while a child that has just been forked still has the file.
            with suppress(OSError):
                _set_lock(file, is_locked=False)
        file.close()
        _open_files.discard(file)


def _acquire(file: FileIO, folder: Path) -> bool:
    try:
        _set_lock(file, is_locked=True)
    except (BlockingIOError, PermissionError):
        raise TrainerError(
            f"Another run is using {folder} now. End it, or choose another --output_dir."
        ) from None
    except OSError as error:
        warn(f"cannot lock {folder} ({error.strerror}). Start no second run in it.")
        return False
    return True


def _set_lock(file: FileIO, is_locked: bool) -> None:
    """Prefers Linux's open file description lock, as on some clusters flock covers one node."""
    if sys.platform == "linux":
        kind = fcntl.F_WRLCK if is_locked else fcntl.F_UNLCK
        # C's `struct flock`: the kind, whence, start, length (0 for the whole file) and pid.
        whole_file = struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0)
        try:
            fcntl.fcntl(file, _F_OFD_SETLK, whole_file)
            return
        except OSError as error:
            if error.errno != errno.EINVAL:  # which a kernel without such locks gives
                raise
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN)
