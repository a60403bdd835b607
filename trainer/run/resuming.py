"""What a checkpoint means for this launch: whether a step is left, and whether its best stands."""

from pathlib import Path
from typing import Any

from ..callbacks import EarlyStopping
from ..checkpoint.fingerprints import refuse
from ..checkpoint.format import Checkpoint, folder_name
from ..checkpoint.store_reading import checkpoint_at
from ..config import TrainConfig, better_direction
from ..errors import TrainerError
from ..messages import notify, warn
from ..old_run import Run
from .find_weights import as_fault, is_same_path
from .settings import changes_since


def has_work_left(run: Run, checkpoint: Checkpoint | None) -> bool:
    """Whether there is a step to take, or an evaluation to make up for."""
    if checkpoint and checkpoint.state.get("finished_by_callback"):
        limits = ("max_epochs", "max_steps")
        run.is_finishing |= all(checkpoint.settings[k] == getattr(run.config, k) for k in limits)
    is_complete = checkpoint is not None and run.is_complete
    if checkpoint and is_complete:
        _refuse_shorter_run(run, checkpoint)
    if run.progress.before_evaluation:
        return True
    if checkpoint and is_complete:
        _refuse_other_settings(run, checkpoint)
        notify(f"This run has already finished, at step {run.step}.")
        if not run.is_finishing or is_finished_by_callback(run):
            notify(
                "To extend it, raise --max_epochs or --max_steps. To start afresh, add --overwrite."
            )
        return False
    if run.config.stop_at_step and run.step >= run.config.stop_at_step:
        notify(f"The run is at step {run.step}. Drop --stop_at_step to go on.")
        return False
    return True


def is_finished_by_callback(run: Run) -> bool:
    """Not by early stopping, which decides anew on each launch, so that its patience may grow."""
    stoppers = [each for each in run.callbacks if isinstance(each, EarlyStopping)]
    return run.is_finishing and not any(each.waited >= each.patience for each in stoppers)


def check_best(run: Run, checkpoint: Checkpoint, eval_sets: dict[str, Any]) -> None:
    """Look for a new best, and say why, if the checkpoint's is lost or cannot be compared."""
    config, step, before = run.config, run.progress.best_step, checkpoint.settings
    has_other_samples = before["max_eval_batches"] != config.max_eval_batches or (
        checkpoint.state["eval_sets"] != eval_sets
        if "eval_sets" in checkpoint.state
        else before["eval_data"] != config.eval_data
    )
    for callback in run.callbacks if has_other_samples else ():
        if isinstance(callback, EarlyStopping) and callback.monitor.startswith("eval/"):
            callback.best, callback.waited = None, 0
    if step is None:
        return
    best = checkpoint_at(run.checkpoints.root / folder_name(step))
    watched = TrainConfig(monitor=before["monitor"], monitor_mode=before["monitor_mode"])
    if (watched.monitor, better_direction(watched)) != (config.monitor, better_direction(config)):
        fault = f"was chosen by {better_direction(watched)} {watched.monitor}"
    elif has_other_samples and config.monitor.startswith("eval/"):
        fault = "was scored on another evaluation set"
    elif best.path == checkpoint.path:
        return
    elif checkpoint.path.parent != best.path.parent:
        if step == run.step:  # the branch saves it for itself
            return
        fault = "stays with the run that this one branches from"
    elif damage := best.find_damage(run.world):
        fault = as_fault(best, damage)
    else:
        return
    warn(f"the best checkpoint, {best.path.name}, {fault}. The best is chosen afresh.")
    run.progress.forget_best()


def _refuse_shorter_run(run: Run, checkpoint: Checkpoint) -> None:
    """A longer run, finished or not, must not pass for the one that was asked for."""
    ended_here = run.run_folder.info.get("finished", {}).get("step") == run.step
    if ended_here and (run.training_data.total_steps or run.step) >= run.step:
        return
    for name in ("max_epochs", "max_steps"):
        before, now = checkpoint.settings[name], getattr(run.config, name)
        if before != now:
            raise refuse(checkpoint, f"{name} was {before} and is now {now}, which leaves no step")


def _refuse_other_settings(run: Run, checkpoint: Checkpoint) -> None:
    stored = dict(checkpoint.stored_settings)
    if run.config.monitor_mode is None:  # format 1 stored the direction that it had guessed
        stored.pop("monitor_mode", None)
    changes, before, now = (
        changes_since(stored, run.config),
        stored.get("train_data"),
        run.config.train_data,
    )
    is_verified = hasattr(run.train_fetcher.dataset, "fingerprint") or Path(now or "").is_file()
    if before and now and before != now and not (is_verified or is_same_path(before, now)):
        changes.append(f"train_data {before} -> {now}")
    if changes:
        raise TrainerError(
            f"{checkpoint.path} ends a run that has already finished, with other settings: "
            f"{', '.join(changes)}. Give each set of settings its own --output_dir, or add "
            "--overwrite. To train on with these, raise --max_epochs or --max_steps."
        )
