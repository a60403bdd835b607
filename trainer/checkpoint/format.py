"""Reading and verifying a checkpoint, on a disk or in a store.

docs/checkpoint-format.md describes it. Later versions must open what this one writes.
"""

import hashlib
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import torch

from .. import state_json
from ..config import TrainConfig, stored_settings
from ..distributed.world import World
from ..errors import TrainerError
from ..store.atomic import replacing
from ..store.downloads import announce, writing_a_copy_in
from ..store.path import Location, Stored, StorePath
from ..store.scratch import digest, scratch_for
from .manifest import Damaged, Files, check_file, described, read_file, read_manifest
from .migrate import FORMAT_VERSION, migrate
from .shared_reading import Placed, SharedReader
from .tensor_files import StoredTensor, read_header

_MOST_OPEN_FILES = 64  # a process may be limited to 256

Headers = dict[str, dict[str, StoredTensor]]
"""The tensors in each file."""


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


class Checkpoint(SharedReader):
    """Its tensors can be read once `find_damage` has found none.

    Each rank verifies its share of the files and holds them open, so a live run may rotate the
    checkpoint away at any time.
    """

    def __init__(self, path: Location) -> None:
        super().__init__()
        self.path: Any = path
        self._held: dict[str, BinaryIO] = {}
        weakref.finalize(self, _close, self._held)

    def find_damage(self, world: World) -> str | None:
        """What is wrong with it, if anything."""
        # Rank 0 reads these for all, as a live run may replace the manifest between two reads.
        head = world.on_main(self._head_or_damage)
        if isinstance(head, str):
            return head
        self._head, self._world = head, world
        files = {k: v for k, v in head[0]["files"].items() if k.endswith(".safetensors")}
        names = sorted(files)
        own = {name: files[name] for name in names[world.rank :: world.size]}
        shares = world.on_every_rank(lambda: self._headers_or_damage(own))
        for rank, share in enumerate(shares):
            if isinstance(share, str):
                return share
            for file_name, header in share.items():
                collection = self._index.setdefault(file_name.rpartition("-")[0], {})
                collection |= {k: Placed(stored, file_name, rank) for k, stored in header.items()}
        return None

    def has_whole_state(self) -> bool:
        return not isinstance(self._head_or_damage(), str)

    @cached_property
    def state(self) -> dict[str, Any]:
        """In today's format, whichever it was stored in."""
        manifest, content = self._head
        return migrate(state_json.loads(content), manifest["format_version"])

    @property
    def step(self) -> int:
        return self.state["progress"]["step"]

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

    @property
    def run_id(self) -> str | None:
        return self.state.get("run_id")

    @property
    def run_folder(self) -> Location:
        """Where its run is, unless it has been copied out of that."""
        return self.path.parent.parent

    @cached_property
    def _head(self) -> tuple[dict[str, Any], bytes]:
        """The manifest, and the content of the state's file."""
        manifest = read_manifest(self.path)
        if manifest["format_version"] > FORMAT_VERSION:
            raise TrainerError(
                f"{self.path} has format version {manifest['format_version']}, and this samestep "
                f"reads up to {FORMAT_VERSION}. Upgrade samestep."
            )
        name = next(name for name in manifest["files"] if name.endswith(".json"))
        content = read_file(self.path, name)
        check_file(name, described(content), manifest["files"][name])
        return manifest, content

    def _head_or_damage(self) -> tuple[dict[str, Any], bytes] | str:
        try:
            return self._head
        except Damaged as damage:
            return str(damage)

    def _headers_or_damage(self, own: Files) -> Headers | str:
        headers = {}
        try:
            self._hold(own)
            for name, listed in own.items():
                with self._open(name) as file:
                    checksum = hashlib.file_digest(file, "sha256").hexdigest()
                    found = {"size": file.seek(0, os.SEEK_END), "sha256": checksum}
                    check_file(name, found, listed)
                    file.seek(0)
                    headers[name] = read_header(file)
        except Damaged as damage:
            return str(damage)
        return headers

    def _hold(self, own: Files) -> None:
        if isinstance(self.path, StorePath):
            self._scratch = scratch_for(self._head[0]["sha256"])
            announce(self.path, (Stored(listed["size"], "") for listed in own.values()))
        # The model's files come first, since an evaluation needs only those.
        for name in sorted(own, key=lambda name: name.startswith("optimizer")):
            try:
                if isinstance(self.path, StorePath):
                    self._download(name)
                if name not in self._held and len(self._held) < _MOST_OPEN_FILES:
                    self._held[name] = self._local(name).open("rb")
                self._local(name).stat()
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                raise Damaged(f"{name} is missing") from None

    def _download(self, name: str) -> None:
        with writing_a_copy_in(self._scratch.path), replacing(self._local(name)) as unfinished:
            (self.path / name).download(unfinished)

    def _local(self, name: str) -> Path:
        if isinstance(self.path, StorePath):
            return self._scratch.path / digest(name)
        return self.path / name

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        try:
            if name in self._held:
                self._held[name].seek(0)
                yield self._held[name]
            else:
                with self._local(name).open("rb") as file:
                    yield file
        except OSError as error:  # on NFS, a file that another node deletes is lost to its readers
            raise TrainerError(
                f"Cannot read {self.path / name}: {error.strerror}. If its run is still training, "
                "it may have been rotated out. Try again, or give that run a higher --keep_last."
            ) from None

    def _read_here(self, placed: Placed) -> torch.Tensor:
        with self._open(placed.file_name) as file:
            return placed.stored.read(file)


def _close(files: dict[str, BinaryIO]) -> None:
    for file in files.values():
        file.close()
