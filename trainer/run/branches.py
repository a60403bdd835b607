"""A branch goes on from another run's step in a folder of its own, and inherits that run's past."""

from contextlib import suppress
from functools import partial
from typing import Any

from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.fingerprints import change_of_dataset, refuse
from ..checkpoint.format import Checkpoint
from ..config import TrainConfig
from ..data.sources import TrainingData
from ..errors import TrainerError
from ..messages import notice, warn
from ..redaction import hide_secrets
from ..store import tree
from ..store.client import AccessDenied
from ..store.path import Location, locate
from . import history, metrics_file
from .contents import read_info
from .find_weights import REWOUND, Weights, is_same_path
from .folder import RunFolder

FOR_NEW_DATA = "To go on with that in a new --output_dir, use --resume_from with --new_data"
_ORDER_OF_SAMPLES = ("seed", "sampler")
SETTINGS_OF_THE_DATA = (*_ORDER_OF_SAMPLES, "global_batch_size", "global_batch_tokens", "drop_last")


def takes_new_data(config: TrainConfig, checkpoint: Checkpoint | None) -> bool:
    """Only as a branch begins. The same command then continues it like any other run."""
    if not (config.new_data and checkpoint):
        return False
    return not is_same_path(str(checkpoint.run_folder), config.output_dir)


def record_launch(
    folder: RunFolder, config: TrainConfig, phase: history.Phase, checkpoint: Checkpoint | None
) -> None:
    """On rank 0, once the folder has begun."""
    earlier = [history.Phase(**each) for each in folder.info.get("history", [])]
    if checkpoint and checkpoint.path.parent != folder.checkpoints.root:
        parent = _parent_of(checkpoint, config)
        earlier = history.phases_of(parent) if parent else []
        earlier = [each for each in earlier if each.after_step < checkpoint.step]
        if parent:
            _inherit_past(folder, parent, checkpoint)
    if checkpoint and not earlier:
        earlier = [history.assumed_from(checkpoint)]
    folder.update_info(history=history.continued(earlier, phase, config), stopped_at=None)


def place_of(weights: Weights | None) -> str | None:
    return hide_secrets(str(weights.path.resolve())) if weights else None


def refuse_unfinished_rewind(config: TrainConfig, folder: Location) -> None:
    """For a folder without a checkpoint, where a new run would otherwise begin."""
    if not config.resume_from and (folder / REWOUND).is_dir():
        raise TrainerError(
            f"A branch was being prepared in {folder}. Repeat its command, with --resume_from and "
            f"--rewind_to. To begin another run there, delete {folder / REWOUND}."
        )


def check_length(config: TrainConfig, leaves_new_data_unused: bool, total: int | None) -> None:
    if leaves_new_data_unused:
        raise TrainerError(
            "--new_data would train on nothing, as the run is at its end. Raise --max_steps or "
            "--max_epochs, or give --rewind_to."
        )
    if total and (late := [step for step in config.skip_steps if step > total]):
        warn(f"--skip_steps has {late[0]}, but the run ends at step {total}.")


def refuse_late_skips(config: TrainConfig, checkpoint: Checkpoint) -> None:
    dropped = set(checkpoint.settings["skip_steps"]) - set(config.skip_steps)
    if ahead := sorted(step for step in dropped if step > checkpoint.step):
        listed = " ".join(map(str, ahead))
        warn(f"--skip_steps replaces the run's own list, so {listed} will be trained on after all.")
    added = set(config.skip_steps) - set(checkpoint.settings["skip_steps"])
    if trained := sorted(step for step in added if step <= checkpoint.step):
        raise TrainerError(
            f"--skip_steps has {trained[0]}, but the weights of step {checkpoint.step} have been "
            f"trained on it. Branch off before it, with --resume_from, --rewind_to "
            f"{trained[0] - 1} and a new --output_dir."
        )


def part_from_parent(
    checkpointer: Checkpointer, folder: RunFolder, is_branch: bool, has_work: bool
) -> None:
    """Save now, where a branch's folder would otherwise not hold a whole run of its own."""
    is_rewound = checkpointer.config.rewind_to is not None
    if is_branch and (is_rewound or checkpointer.progress.best_step or not has_work):
        checkpointer.save(wait=True)
    if is_rewound:
        checkpointer.world.on_main(partial(tree.remove, folder.location / REWOUND))


def refuse_changed_dataset(
    checkpoint: Checkpoint | None, config: TrainConfig, dataset: dict[str, Any]
) -> None:
    if checkpoint is None or takes_new_data(config, checkpoint):
        return
    if change := change_of_dataset(checkpoint.state["dataset"], dataset):
        raise refuse(checkpoint, f"the train dataset {change}", FOR_NEW_DATA)


def follow_data(
    checkpoint: Checkpoint | None, config: TrainConfig, data: TrainingData, dataset: dict[str, Any]
) -> None:
    """After --new_data, in this launch or an earlier one, the data no longer imply the step."""
    if checkpoint is None:
        return
    if takes_new_data(config, checkpoint):
        _find_place_in_new_data(checkpoint, config, data, dataset)
    if offset := checkpoint.state["progress"].get("step_offset"):
        data.total_steps = data.count_steps(offset)


def _find_place_in_new_data(
    checkpoint: Checkpoint, config: TrainConfig, data: TrainingData, dataset: dict[str, Any]
) -> None:
    """Change the checkpoint's progress in memory, before it is restored.

    Mended samples leave the order as it was, so the epoch goes on. Any other order begins anew.
    """
    progress, before = checkpoint.state["progress"], checkpoint.settings
    old_dataset = checkpoint.state["dataset"]
    changed = {name for name in before if before[name] != getattr(config, name, before[name])}
    has_same_samples = old_dataset["samples"] == dataset["samples"]
    if dataset["samples"] is None:  # Only a stream's content can tell.
        has_same_samples = not ("train_data" in changed or change_of_dataset(old_dataset, dataset))
    budgets = (before["global_batch_tokens"], config.global_batch_tokens)
    has_same_order = has_same_samples and not changed.intersection(_ORDER_OF_SAMPLES)

    if not has_same_order or bool(budgets[0]) != bool(budgets[1]):
        progress |= {"batches_in_epoch": 0, "stream_state": None}
        notice(f"--new_data: epoch {progress['epoch']} begins again, with the new data's order.")
    else:
        sizes = (before["global_batch_size"], config.global_batch_size)
        old_size, new_size = budgets if budgets[0] else sizes
        batches = progress["batches_in_epoch"] * old_size // new_size
        last = (data.source.steps_in(progress["epoch"]) or batches + 1) - 1
        progress["batches_in_epoch"] = min(batches, last)
        if old_size != new_size and "batches" in (progress["stream_state"] or {}):
            progress["stream_state"] = None  # Its summary is of batches of the old size.
        notice(f"--new_data: epoch {progress['epoch']} goes on from the same place in the data.")
    earlier = sum(data.source.steps_in(epoch) or 0 for epoch in range(progress["epoch"]))
    progress["step_offset"] = progress["step"] - earlier - progress["batches_in_epoch"]


def _parent_of(checkpoint: Checkpoint, config: TrainConfig) -> Location | None:
    """None for a checkpoint that has been copied out of its run."""
    if config.rewind_to is not None:
        return locate(str(config.resume_from))
    folder = checkpoint.run_folder
    with suppress(AccessDenied):  # The credentials may be for the checkpoint alone.
        run_id = read_info(folder).get("id")
        return folder if run_id and checkpoint.run_id in (None, run_id) else None
    return None


def _inherit_past(folder: RunFolder, parent: Location, checkpoint: Checkpoint) -> None:
    step, awaits_evaluation = checkpoint.step, checkpoint.state["progress"].get("before_evaluation")
    metrics_file.truncate(
        folder.path / "metrics.jsonl", step, bool(awaits_evaluation), parent / "metrics.jsonl"
    )
    place = hide_secrets(str(parent.resolve()))
    folder.update_info(parent={"folder": place, "id": read_info(parent).get("id"), "step": step})
