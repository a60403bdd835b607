"""Find the checkpoint to resume from or to evaluate, passing over damaged ones."""

import shutil
import time
from functools import partial
from pathlib import Path

from ..config import TrainConfig
from ..errors import TrainerError, notify
from ..world import World
from .format import Checkpoint, WeightsFile, folder_name, list_steps


def find_resume_point(root: Path, config: TrainConfig, world: World) -> Checkpoint | None:
    """This run's newest whole checkpoint, or else the one that `resume_from` names."""
    own, damaged = _newest_whole(root, world)
    source = config.resume_from
    for setting in ("resume_from", "init_from"):
        asked = getattr(config, setting)
        if own and asked and asked != own.settings[setting]:
            raise TrainerError(
                f"{root.parent} already holds a run that did not begin with --{setting} "
                f"{asked}. Use another --output_dir, or drop --{setting} to continue that run."
            )
    world.on_main(partial(_tidy, root, damaged))
    if own or not source:
        return own
    found = open_weights(Path(source).expanduser(), world, prefer_best=False)
    if isinstance(found, WeightsFile):
        raise TrainerError(f"{found.path} holds weights alone. Use --init_from for those.")
    return found


def _tidy(root: Path, damaged: list[Path]) -> None:
    for leftover in [*root.glob(".partial-*"), *root.glob(".removing-*")]:
        shutil.rmtree(leftover)
    for path in damaged:
        aside = path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
        notify(f"Set aside as {aside}.")


def open_weights(path: Path, world: World, prefer_best: bool = True) -> Checkpoint | WeightsFile:
    """A file, a checkpoint, or of a run's folder the best checkpoint, or else the newest."""
    if path.is_file():
        return WeightsFile(path)
    if path.name.startswith("step-") and path.is_dir() or (path / "manifest.json").exists():
        if damage := Checkpoint(path).find_damage(world):
            raise TrainerError(f"{path} is damaged: {damage}. Choose another checkpoint.")
        return Checkpoint(path)
    newest, _ = _newest_whole(path / "checkpoints", world)
    if newest is None:
        if (path / "model.safetensors").is_file():
            return WeightsFile(path / "model.safetensors")
        raise TrainerError(
            f"There is no checkpoint in {path}. Name a run's folder, or train first."
        )
    best_step = newest.state["progress"]["best_step"]
    if not prefer_best or best_step in (None, newest.state["progress"]["step"]):
        return newest
    best = Checkpoint(newest.path.with_name(folder_name(best_step)))
    if damage := best.find_damage(world):
        notify(f"Warning: the best checkpoint, {best.path}, is damaged: {damage}.")
        return newest
    return best


def _newest_whole(root: Path, world: World) -> tuple[Checkpoint | None, list[Path]]:
    """The newest checkpoint that verifies, and the damaged ones after it."""
    damaged: dict[Path, str] = {}
    for step in reversed(world.on_main(partial(list_steps, root))):
        checkpoint = Checkpoint(root / folder_name(step))
        if (damage := checkpoint.find_damage(world)) is None:
            for path, damage in damaged.items():
                notify(f"Warning: {path} is damaged: {damage}. Using {checkpoint.path.name}.")
            return checkpoint, list(damaged)
        damaged[checkpoint.path] = damage
    if damaged:
        found = "; ".join(f"{path.name}: {damage}" for path, damage in damaged.items())
        raise TrainerError(
            f"Every checkpoint in {root} is damaged ({found}). Restore one from a backup, or "
            "start afresh with --overwrite."
        )
    return None, []
