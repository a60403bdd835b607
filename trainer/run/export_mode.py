"""`--mode export`: the export of any saved weights, without a training."""

import json
from pathlib import Path

from ..checkpoint.model_state import ModelState
from ..config import TrainConfig
from ..errors import TrainerError
from ..store.atomic import partial_path
from .contents import read_info
from .export_folder import LABEL, digests_in
from .final_weights import Export, Result, label_of, write_weights
from .find_weights import Weights
from .folder import RunFolder


def refuse_other_export(folder: RunFolder, config: TrainConfig, weights: Weights) -> None:
    """A finished run's export/ and its model.safetensors must be of the same weights."""
    folder.require_writable()
    finished = read_info(folder.location).get("finished")
    if not finished or finished.get("is_outdated"):
        return
    is_of_this_run = weights.run_folder.resolve() == folder.location.resolve()
    is_of_its_step = weights.step == finished.get("weights_step", finished["step"])
    is_averaged_alike = config.use_ema == finished["settings"].get("use_ema", False)
    if not (is_of_this_run and is_of_its_step and is_averaged_alike):
        raise TrainerError(
            f"{folder.location} holds a finished run, whose export must be of its final weights. "
            "Name these weights with --init_from, and give another --output_dir."
        )


def result_of(weights: Weights, model: ModelState) -> Result:
    """`model` has just loaded `weights`."""
    tensors = model.tensors()["model"]
    return Result(weights.step, tensors, True, weights.task_state, weights.changed_buffers)


def write_export_alone(
    result: Result, config: TrainConfig, folder: RunFolder, model: ModelState, export: Export
) -> None:
    path = partial_path(folder.path / "exported.safetensors")
    file = write_weights(result, config, None, model, path)

    def fill(staged: Path) -> None:
        assert file
        try:
            file.finish()
            export(path, staged)
            if not any(staged.iterdir()):
                path.rename(staged / "model.safetensors")
        finally:
            path.unlink(missing_ok=True)
        # run.json, which lists a training's export, is only for the holder of the run's lock.
        label = label_of(result, config) | {"files": digests_in(staged)}
        (staged / LABEL).write_text(json.dumps(label) + "\n")

    model.buffers.world.on_main(lambda: folder.replace_export(fill))
