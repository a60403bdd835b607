"""Which weights a complete run leaves as its result: the last or the best, plain or averaged."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..callbacks import CallbackStates
from ..checkpoint.format import Checkpoint, folder_name
from ..checkpoint.model_state import ModelState
from ..checkpoint.store_reading import checkpoint_at
from ..checkpoint.tensors import Collection, Entry
from ..config import TrainConfig, export_settings, portable_settings
from ..distributed.world import World
from ..errors import TrainerError
from ..messages import notify, warn
from ..optim.schedulers import Schedule
from ..progress import Progress
from .find_weights import as_fault
from .folder import RunFolder
from .weights_file import has_weights_file, write_weights_file


def write_final_weights(
    config: TrainConfig,
    folder: RunFolder,
    progress: Progress,
    schedules: Mapping[str, Schedule],
    model: ModelState,
    callbacks: CallbackStates,
    task_state: Callable[[], dict[str, Any]],
    export: Callable[[Path, Path], None],
) -> None:
    """model.safetensors and the task's export, unless they are there already."""
    world = model.buffers.world
    marker = {"step": progress.step, "settings": export_settings(config)}
    if has_weights_file(folder, marker, world):
        return
    if progress.skipped_steps == progress.step:
        raise TrainerError("Every step was skipped, so the weights are untrained.")
    for name, schedule in schedules.items():
        if not schedule.updates:
            warn(
                f"step.update({name and repr(name)}) was never applied in this run, so that "
                "optimizer has trained nothing, or has done so without clipping and the bad-step "
                "guard."
            )

    facts: dict[str, Any] = {"task": task_state(), "settings": portable_settings(config)}
    if config.use_best:
        best = _best_checkpoint(folder, progress, config, world)
        weights, average = _stored(best, "model"), _stored(best, "ema")
        facts |= {"task": best.task_state, "changed_buffers": best.changed_buffers}
    else:
        weights, average = model.tensors()["model"], callbacks.tensors().get("ema", {})
        facts["changed_buffers"] = model.buffers.changed_since_start()
    if config.use_ema:
        weights |= average
    write_weights_file(folder, marker, model, weights, facts, export, world)


def _best_checkpoint(
    folder: RunFolder, progress: Progress, config: TrainConfig, world: World
) -> Checkpoint:
    step = progress.best_step
    if step is None:
        raise TrainerError(
            f"--use_best: this run has no best {config.monitor}. Run the same command with "
            "--use_best false, to get the last step's weights."
        )
    best = checkpoint_at(folder.checkpoints.root / folder_name(step))
    if damage := best.find_damage(world):
        raise TrainerError(f"--use_best: {best.path} {as_fault(best, damage)}.")
    notify(f"The final weights are the best ones, of step {step}.")
    return best


def _stored(checkpoint: Checkpoint, label: str) -> Collection:
    return {
        name: Entry(shape, checkpoint.dtype(label, name), partial(checkpoint.read, label, name))
        for name, shape in checkpoint.shapes(label).items()
    }
