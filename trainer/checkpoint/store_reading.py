"""Read checkpoints from a store, where one counts only once its manifest is there.

These objects stand in for a rename. store_writing.py writes them, and clears them:

    step-N/.earlier-SHA256   a file that the manifest lists, while step N is being saved again
    .replacing               with --overwrite: the old run's files, and the new run's first step
    .incoming/               with --overwrite: the new run's other files, until that step is saved
"""

import hashlib
import io
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..store.atomic import replacing
from ..store.downloads import announce
from ..store.path import Location, Stored, StorePath
from ..store.scratch import digest, locked, scratch_for
from .format import Checkpoint, folder_name, list_steps

REPLACING = ".replacing"


def checkpoint_at(path: Location) -> Checkpoint:
    return StoredCheckpoint(path) if isinstance(path, StorePath) else Checkpoint(path)


def steps_in(root: Location) -> list[int]:
    if isinstance(root, Path):
        return list_steps(root)
    names = set(root.files())
    old = replaced_files(root) if REPLACING in names else []
    names -= {name.removeprefix("checkpoints/") for name in old or ()}
    found = (re.fullmatch(r"step-(\d+)/manifest\.json", name) for name in names)
    return sorted(int(each[1]) for each in found if each)


def replaced_files(root: StorePath) -> list[str] | None:
    """What may be left of an overwritten run, once the new one has a checkpoint."""
    with suppress(FileNotFoundError):
        record = json.loads((root / REPLACING).read_bytes())
        if manifest_checksum(root, record["step"]) != record["manifest"]:
            return record["files"]
    return None


def manifest_checksum(root: StorePath, step: int) -> str | None:
    with suppress(FileNotFoundError):
        text = (root / folder_name(step) / "manifest.json").read_bytes()
        return hashlib.sha256(text).hexdigest()
    return None


def earlier_name(listed: dict[str, Any]) -> str:
    return f".earlier-{listed['sha256']}"


class StoredCheckpoint(Checkpoint):
    """Its JSON is read into memory. `find_damage` fetches the rest, once for each machine."""

    path: StorePath

    def listed_files(self) -> dict[str, Any]:
        return {} if self._manifest_damage() else self._manifest["files"]

    def _hold(self, name: str) -> str | None:
        sources = [] if name in self._held else self._sources(name)
        for source in sources:
            with suppress(FileNotFoundError):
                self._held[name] = io.BytesIO(source.read_bytes())
                if name == "manifest.json" or not self._damage_in(name):
                    break
        return None if name in self._held else f"{name} is missing"

    def _damage_in_share(self, rank: int, ranks: int) -> str | None:
        if damage := self._manifest_damage() or self._damage_in("state.json"):
            return damage
        self._scratch = scratch_for(self._manifest["sha256"])
        files = {k: listed for k, listed in self._manifest["files"].items() if k != "state.json"}
        announce(self.path, (Stored(listed["size"], "") for listed in files.values()))
        names = sorted(files)
        start = rank * len(names) // ranks  # so that a machine's ranks fetch different files
        return next(filter(None, map(self._fetch, names[start:] + names[:start])), None)

    def _fetch(self, name: str) -> str | None:
        """Only a file that verifies is kept."""
        path, damage = self._file(name), None
        with locked(path.with_suffix(".lock")), replacing(path) as unfinished:
            if path.exists():
                return None
            for source in self._sources(name):
                if source.download(unfinished):
                    with unfinished.open("rb") as file:
                        if not (damage := self._difference(name, file)):
                            return None
                    unfinished.unlink()
        return damage or f"{name} is missing"

    def _file(self, name: str) -> Path:
        return self._scratch.path / digest(name)

    def _sources(self, name: str) -> list[StorePath]:
        if name == "manifest.json":
            return [self.path / name]
        return [self.path / name, self.path / earlier_name(self._manifest["files"][name])]
