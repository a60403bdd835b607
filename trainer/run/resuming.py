"""What a checkpoint means for this launch: whether a step is left, and whether its best stands."""

from pathlib import Path
from typing import Any

from ..callbacks import Callback
from ..callbacks.early_stopping import EarlyStopping
from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.fingerprints import change_of_dataset, refuse
from ..checkpoint.format import Checkpoint, folder_name
from ..config import TrainConfig, better_direction
from ..data.batching import Fetcher
from ..data.sources import TrainingData
from ..errors import TrainerError
from ..messages import notify, warn
from ..progress import Position, Progress
from .find_weights import as_fault, is_same_path
from .folder import RunFolder
from .settings import changes_since


def has_work_left(
    config: TrainConfig,
    checkpoint: Checkpoint | None,
    position: Position,
    progress: Progress,
    data: TrainingData,
    fetcher: Fetcher,
    folder: RunFolder,
    callbacks: list[Callback],
) -> bool:
    """Whether there is a step to take, or an evaluation to make up for."""
    if checkpoint is None:
        return True
    limits = ("max_epochs", "max_steps")
    has_same_limits = all(checkpoint.settings[name] == getattr(config, name) for name in limits)
    if checkpoint.state["finished_by_callback"] and has_same_limits:
        position.is_finishing = True

    is_complete = position.is_finishing or data.is_complete(progress.step, progress.epoch)
    if is_complete:
        _refuse_shorter_run(config, checkpoint, folder, data.total_steps)
    if progress.before_evaluation:
        return True
    if is_complete:
        _refuse_other_settings(config, checkpoint, fetcher.dataset)
        notify(f"This run has already finished, at step {progress.step}.")
        if not position.is_finishing or is_finished_by_callback(position, callbacks):
            notify(
                "To extend it, raise --max_epochs or --max_steps. To start afresh, add --overwrite."
            )
        return False
    if config.stop_at_step and progress.step >= config.stop_at_step:
        notify(f"The run is at step {progress.step}. Drop --stop_at_step to go on.")
        return False
    return True


def is_finished_by_callback(position: Position, callbacks: list[Callback]) -> bool:
    """Not by early stopping, which decides anew on each launch, so that its patience may grow."""
    stoppers = [each for each in callbacks if isinstance(each, EarlyStopping)]
    return position.is_finishing and not any(each.waited >= each.patience for each in stoppers)


def check_best(
    checkpointer: Checkpointer,
    checkpoint: Checkpoint,
    eval_sets: dict[str, Any],
    callbacks: list[Callback],
) -> None:
    """Look for a new best, and say why, if the checkpoint's is lost or cannot be compared."""
    config, progress, before = checkpointer.config, checkpointer.progress, checkpoint.settings
    has_other_samples = _evaluates_other_samples(config, checkpoint, eval_sets)
    if has_other_samples:
        for callback in callbacks:
            if isinstance(callback, EarlyStopping) and callback.monitor.startswith("eval/"):
                callback.best, callback.waited = None, 0
    step = progress.best_step
    if step is None:
        return
    best = Checkpoint(checkpointer.root / folder_name(step))
    watched = TrainConfig(monitor=before["monitor"], monitor_mode=before["monitor_mode"])
    if (watched.monitor, better_direction(watched)) != (config.monitor, better_direction(config)):
        fault = f"was chosen by {better_direction(watched)} {watched.monitor}"
    elif has_other_samples and str(config.monitor).startswith("eval/"):
        fault = "was scored on another evaluation set"
    elif best.path == checkpoint.path:
        return
    elif checkpoint.path.parent != best.path.parent:
        if step == progress.step:  # The branch saves this step for itself.
            return
        fault = "stays with the run that this one branches from"
    elif damage := best.find_damage(checkpointer.world):
        fault = as_fault(best, damage)
    else:
        return
    warn(f"the best checkpoint, {best.path.name}, {fault}. The best is chosen afresh.")
    progress.forget_best()


def _evaluates_other_samples(
    config: TrainConfig, checkpoint: Checkpoint, eval_sets: dict[str, Any]
) -> bool:
    if checkpoint.settings["max_eval_batches"] != config.max_eval_batches:
        return True
    if checkpoint.state["eval_sets"] is None:  # Then only the data's path can be compared.
        return checkpoint.settings["eval_data"] != config.eval_data
    before = checkpoint.state["eval_sets"]
    if before.keys() != eval_sets.keys():
        return True
    return any(change_of_dataset(before[name], eval_sets[name]) for name in before)


def _refuse_shorter_run(
    config: TrainConfig, checkpoint: Checkpoint, folder: RunFolder, total_steps: int | None
) -> None:
    """A longer run, finished or not, must not pass for the one that was asked for."""
    step = checkpoint.state["progress"]["step"]
    ended_here = folder.info.get("finished", {}).get("step") == step
    if ended_here and (total_steps or step) >= step:
        return
    for name in ("max_epochs", "max_steps"):
        before, now = checkpoint.settings[name], getattr(config, name)
        if before != now:
            raise refuse(checkpoint, f"{name} was {before} and is now {now}, which leaves no step")


def _refuse_other_settings(config: TrainConfig, checkpoint: Checkpoint, dataset: Any) -> None:
    changes = changes_since(checkpoint.stored_settings, config)
    before, now = checkpoint.stored_settings.get("train_data"), config.train_data
    # Data with a fingerprint has been compared by its content, and so may have moved.
    is_verified = hasattr(dataset, "fingerprint") or Path(now or "").is_file()
    if before and now and before != now and not (is_verified or is_same_path(before, now)):
        changes.append(f"train_data {before} -> {now}")
    if changes:
        raise TrainerError(
            f"{checkpoint.path} ends a run that has already finished, with other settings: "
            f"{', '.join(changes)}. Give each set of settings its own --output_dir, or add "
            "--overwrite. To train on with these, raise --max_epochs or --max_steps."
        )
