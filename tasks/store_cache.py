"""A --cache_dir in a store: one machine tokenizes, and later ones fetch the result.

An entry is there once its list of checksums is, which is uploaded last.
"""

import hashlib
import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer import notify, warn
from trainer.store import tree
from trainer.store.client import StoreError
from trainer.store.downloads import is_visible
from trainer.store.path import StorePath

_CHECKSUMS = "checksums.json"


@dataclass
class StoreCache:
    root: StorePath

    def fetch(self, name: str, folder: Path) -> bool:
        """Into an empty folder. Returns whether the store had the entry whole."""
        entry = self.root / name
        if not (entry / _CHECKSUMS).is_file():
            return False
        try:
            for file_name, checksum in json.loads((entry / _CHECKSUMS).read_bytes()).items():
                if not is_visible(file_name):
                    raise ValueError(f"it lists {file_name}")
                (folder / file_name).parent.mkdir(parents=True, exist_ok=True)
                (entry / file_name).download(folder / file_name)
                if _checksum(folder / file_name) != checksum:
                    raise ValueError(f"{file_name} fails its checksum")
        except (ValueError, FileNotFoundError) as error:
            if isinstance(error, StoreError):
                raise
            warn(f"{entry} is damaged ({error}). The data is prepared again.")
            shutil.rmtree(folder)
            folder.mkdir()
            with suppress(StoreError):  # Without its list, `publish` replaces the entry.
                (entry / _CHECKSUMS).unlink()
            return False
        notify(f"Fetched the prepared data from {entry}.")
        return True

    def publish(self, folder: Path) -> None:
        """Unless the store has it. A run can do without, so a refusal does not end one."""
        entry = self.root / folder.name
        try:
            if (entry / _CHECKSUMS).is_file():
                return
            names = tree.files_in(folder)
            for name in names:
                (entry / name).upload(folder / name)
            checksums = {name: _checksum(folder / name) for name in names}
            (entry / _CHECKSUMS).write_bytes(json.dumps(checksums).encode())
        except StoreError as error:
            warn(
                f"other machines will not find the prepared data in {self.root}. {error}", once=True
            )


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
