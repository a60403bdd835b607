"""manifest.json, which lists a checkpoint's files and so makes it one."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from ..store.path import Location
from .migrate import FORMAT_VERSION

MANIFEST, STATE = "manifest.json", "state.json"

Files = dict[str, Any]
"""Each file's size and checksum, by its name."""


class Damaged(Exception):
    """Its text says what is wrong with a checkpoint."""


def described(content: bytes) -> dict[str, Any]:
    return {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def manifest_for(files: Files) -> bytes:
    content = {"format_version": FORMAT_VERSION, "files": dict(sorted(files.items()))}
    return json.dumps({**content, "sha256": _checksum(content)}, indent=1).encode()


def read_manifest(folder: Location) -> dict[str, Any]:
    text = read_file(folder, MANIFEST)
    try:
        manifest = json.loads(text)
        content = {key: value for key, value in manifest.items() if key != "sha256"}
    except (ValueError, AttributeError):
        raise Damaged(f"{MANIFEST} is not JSON") from None
    if manifest.get("sha256") != _checksum(content):
        raise Damaged(f"{MANIFEST} fails its own checksum")
    return manifest


def listed_files(folder: Location) -> Files:
    """Empty, unless the folder has a whole manifest."""
    with suppress(Damaged):
        return read_manifest(folder)["files"]
    return {}


def read_file(folder: Location, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise Damaged(f"{name} is missing") from None


def check_file(name: str, found: dict[str, Any], listed: dict[str, Any]) -> None:
    if found["size"] != listed["size"]:
        raise Damaged(f"{name} has {found['size']} bytes, not {listed['size']}")
    if found["sha256"] != listed["sha256"]:
        raise Damaged(f"{name} fails its checksum")


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
