"""A checkpoint on disk: reading it, verifying it, and making it appear whole or not at all.

docs/checkpoints.md describes the format. Later versions must open what this one writes.
"""

import hashlib
import json
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import torch
import yaml
from safetensors import SafetensorError, safe_open

from ..config import TrainConfig, stored_settings
from ..distributed.world import World
from ..errors import TrainerError
from ..store.atomic import commit, discard
from ..store.downloads import temporary_copy
from ..store.path import Location
from . import state_json
from .migrate import FORMAT_VERSION, migrate
from .tensor_files import DurableFile, StoredTensor, read_header

_MOST_OPEN_FILES = 64  # a process may be limited to 256


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def list_steps(root: Path) -> list[int]:
    numbers = [path.name.removeprefix("step-") for path in root.glob("step-*")]
    return sorted(int(number) for number in numbers if number.isdigit())


def seal(partial: Path, destination: Path, state: str, files: dict[str, Any]) -> None:
    """Add the JSON files, then give the folder its name."""
    for name, content in (
        ("state.json", state.encode()),
        ("manifest.json", manifest_for(state, files)),
    ):
        file = DurableFile(partial / name)
        file.write(content)
        file.finish()
    commit(partial, destination)


def manifest_for(state: str, files: dict[str, Any]) -> bytes:
    content = state.encode()
    listed = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    files = dict(sorted({**files, "state.json": listed}.items()))
    return _manifest_text({"format_version": FORMAT_VERSION, "files": files})


def remove(path: Path) -> None:
    discard(path)


def settings_beside(folder: Location) -> dict[str, Any]:
    """A run's config.yaml, which stands in where the weights store no settings."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        settings = yaml.safe_load((folder / "config.yaml").read_bytes())
        if isinstance(settings, dict) and "global_batch_size" in settings:
            return settings
    return {}


def _manifest_text(content: dict[str, Any]) -> bytes:
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return json.dumps({**content, "sha256": checksum}, indent=1).encode()


class Checkpoint:
    """Once verified, it holds its files open, so a live run may rotate it away at any time."""

    def __init__(self, path: Location) -> None:
        self.path: Any = path
        self._held: dict[str, BinaryIO] = {}
        weakref.finalize(self, _close, self._held)

    def find_damage(self, world: World) -> str | None:
        """What is wrong with it, if anything. The ranks share the reading."""
        found = world.on_every_rank(lambda: self._damage_in_share(world.rank, world.size))
        return next(filter(None, found), None)

    def has_whole_state(self) -> bool:
        return not (self._manifest_damage() or self._damage_in("state.json"))

    def _damage_in_share(self, rank: int, ranks: int) -> str | None:
        if damage := self._manifest_damage():
            return damage
        names = sorted(self._manifest["files"], key=lambda name: name.startswith("optimizer"))
        missing = map(self._hold, names[:_MOST_OPEN_FILES])
        return next(filter(None, chain(missing, map(self._damage_in, names[rank::ranks]))), None)

    def _manifest_damage(self) -> str | None:
        if missing := self._hold("manifest.json"):
            return missing
        with self._open("manifest.json") as file:
            text = file.read()
        try:
            self._manifest = manifest = json.loads(text)
            content = {key: value for key, value in manifest.items() if key != "sha256"}
        except (ValueError, AttributeError):
            return "manifest.json is not JSON"
        if json.loads(_manifest_text(content)) != manifest:
            return "manifest.json fails its own checksum"
        if manifest["format_version"] > FORMAT_VERSION:
            raise TrainerError(
                f"{self.path} has format version {manifest['format_version']}, and this samestep "
                f"reads up to {FORMAT_VERSION}. Upgrade samestep."
            )
        return self._hold("state.json")

    def _hold(self, name: str) -> str | None:
        try:
            self._held[name] = self._held.get(name) or self._file(name).open("rb")
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return f"{name} is missing"
        return None

    def _damage_in(self, name: str) -> str | None:
        if name not in self._held and not self._file(name).is_file():
            return f"{name} is missing"
        with self._open(name) as file:
            return self._difference(name, file)

    def _difference(self, name: str, file: Any) -> str | None:
        expected = self._manifest["files"][name]
        if (size := file.seek(0, os.SEEK_END)) != expected["size"]:
            return f"{name} has {size} bytes, not {expected['size']}"
        file.seek(0)
        if hashlib.file_digest(file, "sha256").hexdigest() != expected["sha256"]:
            return f"{name} fails its checksum"
        return None

    def _file(self, name: str) -> Path:
        return self.path / name

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        try:
            if name in self._held:
                self._held[name].seek(0)
                yield self._held[name]
            else:
                with self._file(name).open("rb") as file:
                    yield file
        except OSError as error:  # on NFS, a file that another node deletes is lost to its readers
            raise TrainerError(
                f"Cannot read {self.path / name}: {error.strerror}. If its run is still training, "
                "it may have been rotated out. Try again, or give that run a higher --keep_last."
            ) from None

    @cached_property
    def state(self) -> dict[str, Any]:
        """In today's format, whichever it was stored in."""
        with self._open("manifest.json") as file:
            version = json.load(file)["format_version"]
        with self._open("state.json") as file:
            return migrate(state_json.loads(file.read()), version)

    @property
    def stored_settings(self) -> dict[str, Any]:
        return self.state["settings"]

    @property
    def left_at_default(self) -> list[str]:
        return self.state["left_at_default"]

    @property
    def settings(self) -> dict[str, Any]:
        """A setting that is newer than the checkpoint has its default."""
        return stored_settings(TrainConfig()) | self.stored_settings

    @property
    def task_state(self) -> dict[str, Any]:
        return self.state["task"]

    @property
    def base_fingerprint(self) -> str | None:
        return self.state["base_fingerprint"]

    @property
    def changed_buffers(self) -> list[str]:
        return self.state["model"]["changed_buffers"]

    @cached_property
    def _index(self) -> dict[str, dict[str, tuple[str, StoredTensor]]]:
        """Read once: a file's header is as long as its list of tensors."""
        with self._open("manifest.json") as file:
            names = [name for name in json.load(file)["files"] if name.endswith(".safetensors")]
        index: dict[str, Any] = {}
        for name in names:
            with self._open(name) as file:
                entries = {key: (name, stored) for key, stored in read_header(file).items()}
            index.setdefault(name.rpartition("-")[0], {}).update(entries)
        return index

    def collections(self) -> list[str]:
        return list(self._index)

    def shapes(self, collection: str) -> dict[str, tuple[int, ...]]:
        return {name: each.shape for name, (_, each) in self._index.get(collection, {}).items()}

    def dtype(self, collection: str, name: str) -> torch.dtype:
        return self._index[collection][name][1].dtype

    def read(self, collection: str, name: str) -> torch.Tensor:
        file_name, stored = self._index[collection][name]
        with self._open(file_name) as file:
            return stored.read(file)


class WeightsFile:
    """A single safetensors file, such as a run's model.safetensors, read like a checkpoint."""

    def __init__(self, path: Location) -> None:
        self.path, local = path, path if isinstance(path, Path) else temporary_copy(path)
        try:
            # Opening the file checks its header.
            with safe_open(local, "pt") as file:
                stored = state_json.loads((file.metadata() or {}).get("samestep", "{}"))
        except SafetensorError as error:
            raise TrainerError(
                f"{path} is not a whole safetensors file ({error}). Pickles are never loaded."
            ) from None
        self._file = local.open("rb")
        weakref.finalize(self, self._file.close)
        self._tensors = read_header(self._file)
        self.task_state: dict[str, Any] = stored.get("task", {})
        self.base_fingerprint: str | None = stored.get("base_fingerprint")
        self.changed_buffers: list[str] = stored.get("changed_buffers", [])
        self.stored_settings = stored.get("settings") or settings_beside(path.parent)
        self.left_at_default: list[str] = []

    def shapes(self, collection: str) -> dict[str, tuple[int, ...]]:
        return {k: each.shape for k, each in self._tensors.items()} if collection == "model" else {}

    def read(self, collection: str, name: str) -> torch.Tensor:
        return self._tensors[name].read(self._file)


def _close(files: dict[str, BinaryIO]) -> None:
    for file in files.values():
        file.close()
