"""model.safetensors and the task's export, which a run writes when it is complete."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..storage import commit, partial_path
from ..world import World
from . import state_json
from .model_state import ModelState
from .run_folder import RunFolder
from .tensor_files import TensorFile
from .tensors import Collection, layout_of


def has_final_weights(folder: RunFolder, marker: dict[str, Any], world: World) -> bool:
    path = folder.path / "model.safetensors"
    return world.on_main(lambda: folder.info.get("finished") == marker and path.exists())


def write_final_weights(
    folder: RunFolder,
    marker: dict[str, Any],
    model: ModelState,
    replacements: Collection,
    task_state: dict[str, Any],
    export: Callable[[Path, Path], None],
    world: World,
) -> None:
    """`marker` tells these weights from those of an earlier end of the same run."""
    path, weights = folder.path / "model.safetensors", model.tensors()["model"] | replacements
    # Under each of its names, so that `load_state_dict` takes the file as it is.
    weights |= {alias: weights[name] for alias, name in model.names.aliases.items()}
    stored: dict[str, Any] = {"task": task_state, "base_fingerprint": model.names.base_fingerprint}
    if changed := model.buffers.changed_since_start():
        stored["changed_buffers"] = changed
    layout, metadata = layout_of(weights), {"samestep": state_json.dumps(stored)}
    file = TensorFile(partial_path(path), layout, metadata) if world.is_main else None
    for name in layout:
        tensor = weights[name].assemble()
        if file:
            file.add(tensor)

    def finish() -> None:
        assert file
        file.finish()
        commit(file.path, path)
        folder.write_export(partial(export, path))
        folder.update_info(finished=marker)

    world.on_main(finish)
