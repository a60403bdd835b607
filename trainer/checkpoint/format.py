"""A checkpoint on disk: reading it, verifying it, and making it appear whole or not at all.

docs/checkpoints.md describes the format. Later versions must open what this one writes.
"""

import hashlib
import json
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..config import TrainConfig, stored_settings
from ..errors import TrainerError
from ..storage import commit
from ..world import World
from . import state_json
from .tensor_files import DurableFile

FORMAT_VERSION = 2


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def list_steps(root: Path) -> list[int]:
    numbers = [path.name.removeprefix("step-") for path in root.glob("step-*")]
    return sorted(int(number) for number in numbers if number.isdigit())


def seal(partial: Path, destination: Path, state: str, files: dict[str, Any]) -> None:
    """Add the JSON files, then give the folder its name."""
    state_file = DurableFile(partial / "state.json")
    state_file.write(state.encode())
    files = dict(sorted({**files, "state.json": state_file.finish()}.items()))
    manifest = DurableFile(partial / "manifest.json")
    manifest.write(_manifest_text({"format_version": FORMAT_VERSION, "files": files}))
    manifest.finish()
    commit(partial, destination)


def remove(path: Path) -> None:
    """Take the name away first, so that a half-deleted checkpoint is never seen."""
    shutil.rmtree(path.rename(path.with_name(f".removing-{path.name}")))


def _manifest_text(content: dict[str, Any]) -> bytes:
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return json.dumps({**content, "sha256": checksum}, indent=1).encode()


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path

    def find_damage(self, world: World) -> str | None:
        """What is wrong with it, if anything. The ranks share the reading."""
        found = world.on_every_rank(lambda: self._damage_in_share(world.rank, world.size))
        return next(filter(None, found), None)

    def _damage_in_share(self, rank: int, ranks: int) -> str | None:
        try:
            manifest = json.loads((self.path / "manifest.json").read_bytes())
            content = {key: value for key, value in manifest.items() if key != "sha256"}
        except (FileNotFoundError, ValueError, AttributeError):
            return "manifest.json is missing or is not JSON"
        if json.loads(_manifest_text(content)) != manifest:
            return "manifest.json fails its own checksum"
        if manifest["format_version"] > FORMAT_VERSION:
            raise TrainerError(
                f"{self.path} has format version {manifest['format_version']}, and this samestep "
                f"reads up to {FORMAT_VERSION}. Upgrade samestep."
            )
        for name, expected in list(manifest["files"].items())[rank::ranks]:
            path = self.path / name
            if not path.is_file():
                return f"{name} is missing"
            if path.stat().st_size != expected["size"]:
                return f"{name} has {path.stat().st_size} bytes, not {expected['size']}"
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected["sha256"]:
                    return f"{name} fails its checksum"
        return None

    @cached_property
    def state(self) -> dict[str, Any]:
        return state_json.loads((self.path / "state.json").read_bytes())

    @property
    def settings(self) -> dict[str, Any]:
        """A setting that is newer than the checkpoint has its default."""
        return stored_settings(TrainConfig()) | self.state["settings"]

    @property
    def task_state(self) -> dict[str, Any]:
        return self.state["task"]

    @property
    def base_fingerprint(self) -> str | None:
        return self.state["base_fingerprint"]

    @property
    def changed_buffers(self) -> list[str]:
        return self.state.get("model", {}).get("changed_buffers", [])

    @cached_property
    def _index(self) -> dict[str, dict[str, tuple[Path, tuple[int, ...]]]]:
        index: dict[str, Any] = {}
        for name in json.loads((self.path / "manifest.json").read_bytes())["files"]:
            if name.endswith(".safetensors"):
                path = self.path / name
                entries = {key: (path, shape) for key, shape in _shapes_in(path).items()}
                index.setdefault(name.rpartition("-")[0], {}).update(entries)
        return index

    def collections(self) -> list[str]:
        return list(self._index)

    def shapes(self, collection: str) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (_, shape) in self._index.get(collection, {}).items()}

    def read(self, collection: str, name: str) -> torch.Tensor:
        return _read(self._index[collection][name][0], name)


class WeightsFile:
    """A single safetensors file, such as a run's model.safetensors, read like a checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "pt") as file:
                stored = state_json.loads((file.metadata() or {}).get("samestep", "{}"))
        except SafetensorError as error:
            raise TrainerError(
                f"{path} is not a whole safetensors file ({error}). Pickles are never loaded."
            ) from None
        self.task_state: dict[str, Any] = stored.get("task", {})
        self.base_fingerprint: str | None = stored.get("base_fingerprint")
        self.changed_buffers: list[str] = stored.get("changed_buffers", [])

    def shapes(self, collection: str) -> dict[str, tuple[int, ...]]:
        return _shapes_in(self.path) if collection == "model" else {}

    def read(self, collection: str, name: str) -> torch.Tensor:
        return _read(self.path, name)


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def _read(path: Path, name: str) -> torch.Tensor:
    # Opened for each tensor, because the pages of an open mapping count as this rank's memory.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
