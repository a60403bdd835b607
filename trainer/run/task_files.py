"""The files in task/ that give weights their meaning, such as a tokenizer, travel with them."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..checkpoint.tensors import Collection, TensorState, whole_entry
from ..distributed.world import World
from ..store import tree
from ..store.client import AccessDenied
from ..store.downloads import is_visible, local_copy
from ..store.path import Location, StorePath
from ..store.scratch import scratch_for
from .contents import read_info
from .find_weights import Weights
from .folder import RunFolder

_LABEL = "task"


class TaskFiles(TensorState):
    """Their part of a checkpoint: each file's bytes, as a tensor under its name."""

    def __init__(self, folder: Path, names: Iterable[str], world: World) -> None:
        contents = world.broadcast(_read(folder, names) if world.is_main else {})
        self._entries = {
            name: whole_entry(torch.from_numpy(np.frombuffer(content, np.uint8).copy()))
            for name, content in contents.items()
        }

    def tensors(self) -> dict[str, Collection]:
        return {_LABEL: self._entries} if self._entries else {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A task needs its files before this, and gets them from `task_folder_of`."""


def task_folder_of(weights: Weights, own: RunFolder, world: World) -> Path | None:
    """A local copy of task/ as the weights' run wrote it, or of what their checkpoint holds."""
    if world.on_main(lambda: _lies_in_its_run(weights)):
        if weights.run_folder.resolve() == own.location.resolve():
            return own.path / "task"
        return _local(weights.run_folder / "task")
    if not weights.shapes(_LABEL):
        return None
    scratch = scratch_for(weights.path, weights.run_id, world.rank)
    scratch.keep_until_exit()
    for name, content in weights.read_all(_LABEL):
        if is_visible(name):
            tree.write(scratch.path / "task" / name, content.numpy().tobytes())
    return scratch.path / "task"


def _lies_in_its_run(weights: Weights) -> bool:
    folder = weights.run_folder
    if isinstance(folder, StorePath) and folder.is_link:
        return False
    with suppress(AccessDenied):  # The credentials may be for the weights alone.
        # If either side has no id, lying there is all the evidence that there is.
        is_same_run = weights.run_id in (None, read_info(folder).get("id", weights.run_id))
        return is_same_run and (folder / "task").is_dir()
    return False


def _local(folder: Location) -> Path:
    return folder if isinstance(folder, Path) else Path(local_copy(folder.url))


def _read(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    contents = {}
    for name in names:
        path = folder / name
        inside = [path / each for each in tree.files_in(path)] if path.is_dir() else [path]
        for file in filter(Path.is_file, inside):
            contents[file.relative_to(folder).as_posix()] = file.read_bytes()
    return contents
