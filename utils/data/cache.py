"""Prepared data, kept by content and settings. An entry exists only once it is whole."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from .options import DataError, ReadOptions


def cache_root(options: ReadOptions) -> Path:
    default = Path(__file__).resolve().parents[2] / "cache"
    return Path(options.cache_dir or os.environ.get("SAMESTEP_CACHE") or default).expanduser()


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    status = path.stat()
    return _file_digest(path.resolve(), status.st_size, status.st_mtime_ns)


@cache
def _file_digest(path: Path, size: int, modified: int) -> str:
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
    if not _is_whole(folder):
        unfinished = folder.with_suffix(".partial")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = folder.with_suffix(".lock").open("w")
        except OSError as error:
            raise DataError(
                f"Cannot write in {folder.parent}: {error.strerror}. Set --cache_dir."
            ) from None
        with lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not _is_whole(folder):
                for stale in (unfinished, folder):
                    shutil.rmtree(stale, ignore_errors=True)
                unfinished.mkdir()
                result = build(unfinished)
                sizes = {path.name: path.stat().st_size for path in unfinished.iterdir()}
                (unfinished / "entry.json").write_text(
                    json.dumps({"sizes": sizes, "result": result})
                )
                unfinished.rename(folder)
    return folder, json.loads((folder / "entry.json").read_bytes())["result"]


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "entry.json").read_bytes())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
