"""A single safetensors file, such as a run's model.safetensors, read like a checkpoint."""

import json
import os
import weakref
from contextlib import suppress
from typing import Any

import torch
import yaml

from .. import state_json
from ..distributed.world import World
from ..errors import TrainerError
from ..redaction import HIDDEN
from ..store.path import Location
from ..store.reader import open_for_reading
from .shared_reading import Placed, SharedReader
from .tensor_files import read_header, read_metadata


class WeightsFile(SharedReader):
    def __init__(self, path: Location, world: World | None = None) -> None:
        """With a `world`, its ranks share the reading."""
        super().__init__()
        self.path, self.run_folder = path, path.parent
        self._world = world or self._world
        self._file = open_for_reading(path)
        weakref.finalize(self, self._file.close)
        try:
            stored = state_json.loads(read_metadata(self._file).get("samestep", "{}"))
            self._share_out()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            if isinstance(error, TrainerError):
                raise
            raise TrainerError(
                f"{path} is not a whole safetensors file ({error}). Pickles are never loaded."
            ) from None
        self.step: int | None = stored.get("step")
        self.run_id: str | None = stored.get("run_id")
        self.task_state: dict[str, Any] = stored.get("task", {})
        self.base_fingerprint: str | None = stored.get("base_fingerprint")
        self.changed_buffers: list[str] = stored.get("changed_buffers", [])
        self.stored_settings = self._completed(stored.get("settings"))
        self.left_at_default: list[str] = []

    def _completed(self, published: dict[str, Any] | None) -> dict[str, Any]:
        """While the file lies in its run's folder, that has the settings which it leaves out."""
        if not published:
            return settings_beside(self.run_folder)
        beside = {}
        with suppress(OSError, ValueError, AttributeError):
            info = json.loads((self.run_folder / "run.json").read_bytes())
            if self.run_id and info.get("id") == self.run_id:
                beside = settings_beside(self.run_folder)
        known = {name: value for name, value in published.items() if value != HIDDEN}
        return published | beside | known

    def _share_out(self) -> None:
        size = self._file.seek(0, os.SEEK_END)
        self._file.seek(0)
        loads = [0] * self._world.size
        self._index["model"] = {}
        for name, stored in read_header(self._file).items():
            if stored.start + stored.size > size:
                raise ValueError(f"it ends before {name} does")
            reader = loads.index(min(loads))
            loads[reader] += stored.size
            self._index["model"][name] = Placed(stored, self.path.name, reader)

    def _read_here(self, placed: Placed) -> torch.Tensor:
        return placed.stored.read(self._file)


def settings_beside(folder: Location) -> dict[str, Any]:
    """A run's config.yaml, which stands in where the weights store no settings."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        settings = yaml.safe_load((folder / "config.yaml").read_bytes())
        if isinstance(settings, dict) and "global_batch_size" in settings:
            return settings
    return {}
