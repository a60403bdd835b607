"""model.safetensors and the task's export, which a run writes when it is complete."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoint import state_json
from ..checkpoint.model_state import ModelState
from ..checkpoint.tensor_files import TensorFile
from ..checkpoint.tensors import Collection, layout_of
from ..distributed.world import World
from ..errors import TrainerError
from ..store.atomic import partial_path, replacing
from .folder import RunFolder


def has_weights_file(folder: RunFolder, marker: dict[str, Any], world: World) -> bool:
    def is_current() -> bool:
        last = folder.info.get("finished", {"step": None})
        is_same = last["step"] == marker["step"]
        is_same = is_same and all(
            last["settings"].get(name, False) == value for name, value in marker["settings"].items()
        )
        return is_same and (folder.path / "model.safetensors").exists()

    return world.on_main(is_current)


def write_weights_file(
    folder: RunFolder,
    marker: dict[str, Any],
    model: ModelState,
    weights: Collection,
    facts: dict[str, Any],
    export: Callable[[Path, Path], None],
    world: World,
) -> None:
    """`marker` goes into run.json, and `facts` into the file itself."""
    path = folder.path / "model.safetensors"
    # Under each of its names, so that `load_state_dict` takes the file as it is.
    weights = {name: entry for name, entry in weights.items() if name not in model.shards} | {
        alias: weights[name] for alias, name in model.current_names().items()
    }
    stored = {**facts, "base_fingerprint": model.names.base_fingerprint}
    layout, metadata = layout_of(weights), {"samestep": state_json.dumps(stored)}
    file = TensorFile(partial_path(path), layout, metadata) if world.is_main else None
    for name in layout:
        tensor = weights[name].assemble()
        if file:
            file.add(tensor)

    def finish() -> None:
        assert file
        try:
            with replacing(path) as unfinished:
                file.finish()
                file.path.rename(unfinished)
            folder.finish(marker, partial(export, path))
        except TrainerError as error:
            raise TrainerError(
                f"{error} The last checkpoint is whole: mend that, then run the same command to "
                "write the final weights."
            ) from None
        finally:
            file.path.unlink(missing_ok=True)

    world.on_main(finish)
