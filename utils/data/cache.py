"""Prepared data, kept by content and settings. An entry exists only once it is whole."""

import errno
import fcntl
import hashlib
import json
import os
import secrets
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from .options import DataError, ReadOptions
from .report import line_from_json, lines_to_json

_WORTH_SHARING = ("corpus", "characters", "shared", "chats")
"""Entries that take long to make, and name no path of one machine's in their data."""


def cache_root(options: ReadOptions) -> Path:
    default = Path(__file__).resolve().parents[2] / "cache"
    if __name__.startswith("samestep."):  # installed from the wheel: stay out of site-packages
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "samestep")
    own = None if is_in_a_store(options.cache_dir) else options.cache_dir
    return Path(own or os.environ.get("SAMESTEP_CACHE") or default).expanduser()


def is_in_a_store(cache_dir: str | None) -> bool:
    """Such a cache is shared between machines, and each works in a local copy of its entries."""
    return "://" in str(cache_dir or "")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    status = path.stat()
    # A copy can keep a file's size and date, but not its inode and its time of change.
    version = (status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)
    return _file_digest(path.resolve(), version)


@cache
def _file_digest(path: Path, version: tuple[int, ...]) -> str:
    """Remembered, because a run asks several times and a corpus takes minutes to read."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _code_digest() -> str:
    """People edit these readers, and an edit must not be hidden by an old entry."""
    return digest([file_digest(path) for path in sorted(Path(__file__).parent.glob("*.py"))])


def cached(
    options: ReadOptions, kind: str, key: Any, build: Callable[[Path], dict[str, Any]]
) -> tuple[Path, dict[str, Any]]:
    """The entry's folder and what `build` returned when it filled that folder."""
    folder = cache_root(options) / f"{kind}-{digest(key, _code_digest())}"
    shared = options.shared_cache() if kind in _WORTH_SHARING else None

    def fetch_or_build(unfinished: Path) -> dict[str, Any]:
        if shared and shared.fetch(folder.name, unfinished):
            return _result_in(unfinished)
        return build(unfinished)

    if not _is_whole(folder):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = folder.with_suffix(".lock").open("w")
        except OSError as error:
            raise _cannot_write(folder.parent, error) from None
        with lock, reporting_no_room(folder.parent):
            # The lock only saves work. Lustre may have none, or one for each host.
            writer = socket.gethostname()
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX)
            except OSError:
                writer += f"-{secrets.token_hex(4)}"
            if not _is_whole(folder):
                _fill(folder, folder.with_suffix(f".partial-{writer}"), fetch_or_build)
    if shared:
        shared.publish(folder)
    return folder, _result_in(folder)


def _result_in(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "entry.json").read_bytes(), object_hook=line_from_json)["result"]


def _cannot_write(root: Path, error: OSError) -> DataError:
    return DataError(
        f"Cannot write in {root}: {error.strerror or error}. It is the cache for prepared data. "
        "Make room there, or set --cache_dir."
    )


def _is_out_of_room(error: OSError) -> bool:
    # NumPy reports a short write without a number.
    is_short_write = error.errno is None and " requested and " in str(error)
    return is_short_write or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@contextmanager
def reporting_no_room(root: Path) -> Iterator[None]:
    """Also where a reader has taken the failure for a fault of the file that it was reading."""
    try:
        yield
    except (OSError, DataError) as error:
        cause: BaseException | None = error
        while cause is not None:
            is_denied = isinstance(cause, PermissionError) and str(root) in str(cause.filename)
            if isinstance(cause, OSError) and (is_denied or _is_out_of_room(cause)):
                raise _cannot_write(root, cause) from None
            cause = cause.__context__
        raise


def _fill(folder: Path, unfinished: Path, build: Callable[[Path], dict[str, Any]]) -> None:
    """Of several processes that build one entry, the first to finish is kept."""
    _delete(unfinished)  # a killed process may have left it
    try:
        unfinished.mkdir()
        result = lines_to_json(build(unfinished))
        (unfinished / "entry.json").unlink(missing_ok=True)
        files = (path for path in unfinished.rglob("*") if path.is_file())
        sizes = {str(path.relative_to(unfinished)): path.stat().st_size for path in files}
        (unfinished / "entry.json").write_text(json.dumps({"sizes": sizes, "result": result}))
        if folder.exists() and not _is_whole(folder):
            _delete(folder)
        try:
            unfinished.rename(folder)
        except OSError:
            if not _is_whole(folder):
                raise
    finally:
        _delete(unfinished)


@contextmanager
def write_then_rename(unfinished: Path, path: Path) -> Iterator[Path]:
    """A file or folder made at `unfinished` becomes `path`, or is deleted if making it fails."""
    _delete(unfinished)  # a killed process may have left it
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        _delete(unfinished)


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "entry.json").read_bytes())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
