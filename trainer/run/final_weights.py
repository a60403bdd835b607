"""Which weights a complete run leaves as its result: the last or the best, plain or averaged."""

from functools import partial
from typing import Any

from ..callbacks import CallbackStates
from ..checkpoint.format import Checkpoint, folder_name
from ..checkpoint.model_state import ModelState
from ..checkpoint.store_reading import checkpoint_at
from ..checkpoint.tensors import Collection, Entry
from ..config import export_settings, portable_settings
from ..errors import TrainerError
from ..messages import notify, warn
from ..old_run import Run
from ..task import Task
from .find_weights import as_fault
from .weights_file import has_final_weights, write_final_weights


def write_final_model(run: Run, task: Task, model: ModelState) -> None:
    """model.safetensors and the task's export, unless they are there already."""
    config = run.config
    marker = {"step": run.progress.step, "settings": export_settings(config)}
    if has_final_weights(run.run_folder, marker, run.world):
        return
    if run.progress.skipped_steps == run.progress.step:
        raise TrainerError("Every step was skipped, so the weights are untrained.")
    for name in (name for name, schedule in run.schedules.items() if not schedule.updates):
        warn(
            f"step.update({name and repr(name)}) was never applied in this run, so that "
            "optimizer has trained nothing, or has done so without clipping and the bad-step guard."
        )
    facts: dict[str, Any] = {"task": task.task_state(), "settings": portable_settings(config)}
    with run.engine.at_rest():
        if best := _best_checkpoint(run):
            weights = _stored(best, "model") | (_stored(best, "ema") if config.use_ema else {})
            facts |= {"task": best.task_state, "changed_buffers": best.changed_buffers}
        else:
            copies = CallbackStates(lambda: run.callbacks, run.parameter_shards).tensors()
            weights = model.tensors()["model"] | (copies["ema"] if config.use_ema else {})
            facts["changed_buffers"] = model.buffers.changed_since_start()
        write_final_weights(run.run_folder, marker, model, weights, facts, task.export, run.world)


def _best_checkpoint(run: Run) -> Checkpoint | None:
    if not run.config.use_best:
        return None
    if (step := run.progress.best_step) is None:
        raise TrainerError(
            f"--use_best: this run has no best {run.config.monitor}. Run the same command with "
            "--use_best false, to get the last step's weights."
        )
    best = checkpoint_at(run.checkpoints.root / folder_name(step))
    if damage := best.find_damage(run.world):
        raise TrainerError(f"--use_best: {best.path} {as_fault(best, damage)}.")
    notify(f"The final weights are the best ones, of step {step}.")
    return best


def _stored(checkpoint: Checkpoint, label: str) -> Collection:
    return {
        name: Entry(shape, checkpoint.dtype(label, name), partial(checkpoint.read, label, name))
        for name, shape in checkpoint.shapes(label).items()
    }
