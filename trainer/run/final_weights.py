"""A complete run's one result: its best or last weights, plain or averaged, and their export."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .. import state_json
from ..checkpoint.format import Checkpoint, folder_name
from ..checkpoint.model_state import ModelState
from ..checkpoint.tensor_files import TensorFile
from ..checkpoint.tensors import Collection, Entry, assembled, layout_of
from ..config import TrainConfig, export_settings, published_settings
from ..distributed.world import World
from ..errors import TrainerError
from ..messages import notify, warn
from ..optim.schedulers import Schedule
from ..progress import Progress
from ..store.atomic import partial_path
from .export_folder import LABEL
from .find_weights import as_fault
from .folder import RunFolder

Export = Callable[[Path, Path], None]
"""From model.safetensors to a folder, as `Task.export` is."""


@dataclass(frozen=True)
class Result:
    step: int | None
    """None for another program's weights."""
    weights: Collection
    is_in_model: bool
    """Whether the model has just these weights now."""
    task_state: dict[str, Any]
    changed_buffers: list[str]


def check_was_trained(progress: Progress, schedules: Mapping[str, Schedule]) -> None:
    if progress.skipped_steps == progress.step:
        raise TrainerError("Every step was skipped, so the weights are untrained.")
    for name, schedule in schedules.items():
        if not schedule.updates:
            warn(
                f"step.update({name and repr(name)}) was never applied in this run, so that "
                "optimizer has trained nothing, or has done so without clipping and the bad-step "
                "guard."
            )


def choose_result(
    config: TrainConfig,
    folder: RunFolder,
    progress: Progress,
    model: ModelState,
    average: Collection,
    task_state: dict[str, Any],
) -> Result:
    """`average` and `task_state` are those of the last step."""
    step = _step_of_result(config, progress)
    if step == progress.step:
        weights, changed = model.tensors()["model"], model.buffers.changed_since_start()
    else:
        best = _best_checkpoint(folder, step, model.buffers.world)
        weights, average = _stored(best, "model"), _stored(best, "ema")
        task_state, changed = best.task_state, best.changed_buffers
    if config.use_ema:
        if not average:
            raise TrainerError(f"--use_ema: step {step} was trained without --ema_decay.")
        weights |= average
    return Result(step, weights, step == progress.step and not config.use_ema, task_state, changed)


def write_result(
    result: Result,
    config: TrainConfig,
    folder: RunFolder,
    last_step: int,
    model: ModelState,
    export: Export,
) -> None:
    """model.safetensors and the task's export."""
    world, path = model.buffers.world, folder.path / "model.safetensors"
    file = write_weights(result, config, folder.info["id"], model, partial_path(path))

    def labelled_export(staged: Path) -> None:
        export(path, staged)
        if any(staged.iterdir()):
            (staged / LABEL).write_text(json.dumps(label_of(result, config)) + "\n")

    def finish() -> None:
        assert file
        ending = {
            "step": last_step,
            "weights_step": result.step,
            "settings": export_settings(config),
        }
        try:
            folder.finish(file, labelled_export, ending)
        except TrainerError as error:
            raise TrainerError(
                f"{error} The last checkpoint is whole: mend that, then run the same command to "
                "write the final files."
            ) from None
        finally:
            file.path.unlink(missing_ok=True)

    world.on_main(finish)


def label_of(result: Result, config: TrainConfig) -> dict[str, Any]:
    return {"step": result.step, "use_ema": config.use_ema}


def write_weights(
    result: Result, config: TrainConfig, run_id: str | None, model: ModelState, path: Path
) -> TensorFile | None:
    """All ranks call this. Rank 0 gets the file, and must still `finish` it."""
    world = model.buffers.world
    # Under each of its names, so that `load_state_dict` takes the file as it is.
    weights = {name: entry for name, entry in result.weights.items() if name not in model.shards}
    weights |= {alias: result.weights[name] for alias, name in model.current_names().items()}
    facts = {
        **label_of(result, config),
        "task": result.task_state,
        "settings": published_settings(config),
        "changed_buffers": result.changed_buffers,
        "base_fingerprint": model.names.base_fingerprint,
        "run_id": run_id,
    }
    metadata = {"step": str(result.step), "samestep": state_json.dumps(facts)}
    file = TensorFile(path, layout_of(weights), metadata) if world.is_main else None
    for _, _, tensor in assembled({"model": weights}, world):
        if file:
            file.add(tensor)
    return file


def _step_of_result(config: TrainConfig, progress: Progress) -> int:
    if config.use_best is False or not config.monitor:
        return progress.step
    if progress.best_step is not None:
        notify(f"The final weights are the best ones, of step {progress.best_step}.")
        return progress.best_step
    if config.use_best:
        raise TrainerError(
            f"--use_best: this run has no best {config.monitor}. Run the same command with "
            "--use_best false, to get the last step's weights."
        )
    warn(f"this run has no best {config.monitor}, so its result is its last step.")
    return progress.step


def _best_checkpoint(folder: RunFolder, step: int, world: World) -> Checkpoint:
    best = Checkpoint(folder.checkpoints.root / folder_name(step))
    if damage := best.find_damage(world):
        raise TrainerError(
            f"The best checkpoint, {best.path}, {as_fault(best, damage)}. Run the same command "
            "with --use_best false, to get the last step's weights."
        )
    return best


def _stored(checkpoint: Checkpoint, label: str) -> Collection:
    return {
        name: Entry(shape, checkpoint.dtype(label, name), partial(checkpoint.read, label, name))
        for name, shape in checkpoint.shapes(label).items()
    }
