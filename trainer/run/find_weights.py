"""Find the checkpoint to resume from or to evaluate, passing over damaged ones."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..checkpoint.directory import CheckpointDirectory
from ..checkpoint.format import Checkpoint, WeightsFile, folder_name
from ..checkpoint.store_reading import checkpoint_at, steps_in
from ..config import TrainConfig
from ..distributed.world import World
from ..errors import TrainerError, hide_secrets
from ..messages import warn
from ..store.path import Location, locate
from .folder import recover_if_abandoned
from .overwrite import surviving_run

Weights = Checkpoint | WeightsFile

_ATTEMPTS = 20


def find_resume_point(
    directory: CheckpointDirectory | Path, config: TrainConfig, world: World
) -> Checkpoint | None:
    """This run's newest whole checkpoint, or else the one that `resume_from` names."""
    directory = CheckpointDirectory(directory) if isinstance(directory, Path) else directory
    root = directory.root
    own, damaged = _newest_whole(root, world.on_main(directory.steps), world)
    _report(root, own, damaged)
    source = config.resume_from
    for setting in ("resume_from", "init_from"):
        asked = getattr(config, setting)
        if own and asked and not is_same_path(asked, own.settings[setting]):
            raise TrainerError(
                f"{root.parent} already holds a run that did not begin with --{setting} "
                f"{asked}. Use another --output_dir, or drop --{setting} to continue that run."
            )
    world.on_main(partial(directory.tidy, list(damaged)))
    if own or not source:
        return own
    found = open_weights(locate(source), world, prefer_best=False)
    if isinstance(found, WeightsFile):
        raise TrainerError(f"{found.path} holds weights alone. Use --init_from for those.")
    return found


def open_weights(path: Location, world: World, prefer_best: bool = True) -> Weights:
    """A file, a checkpoint, or of a run's folder the best checkpoint, or else the newest."""
    if path.is_file():
        return WeightsFile(path)
    if _is_checkpoint(path):
        if damage := (named := checkpoint_at(path)).find_damage(world):
            raise TrainerError(f"{path} is damaged: {damage}. Choose another checkpoint.")
        return named
    world.on_main(partial(recover_if_abandoned, path))
    root = path / "checkpoints"
    for _ in range(_ATTEMPTS):
        listing = world.on_main(partial(_listing, root))
        newest, damaged = _newest_whole(root, world.on_main(partial(steps_in, root)), world)
        best = _best_of(newest) if newest and prefer_best else None
        best_damage = best.find_damage(world) if best else None
        # What looks like damage may be a run that is training, and rotating its checkpoints.
        if not (damaged or best_damage) or listing == world.on_main(partial(_listing, root)):
            break
    _report(root, newest, damaged)
    if newest is None:
        if (path / "model.safetensors").is_file():
            return WeightsFile(path / "model.safetensors")
        raise TrainerError(
            f"There is no checkpoint in {path}. Name a run's folder, or train first."
        )
    if best and best_damage:
        warn(
            f"the best checkpoint, {best.path}, {as_fault(best, best_damage)}. "
            f"Using {newest.path.name}."
        )
        return newest
    return best or newest


def peek_weights(path: Location, prefer_best: bool) -> Weights | None:
    """What `open_weights` will most likely find, without a world and without reading tensors."""
    if path.is_file():
        return WeightsFile(path)
    if _is_checkpoint(path):
        return _first_readable([checkpoint_at(path)])
    path = surviving_run(path) if isinstance(path, Path) else path
    root = path / "checkpoints"
    for _ in range(_ATTEMPTS):
        steps = steps_in(root)
        if newest := _first_readable(checkpoint_at(root / folder_name(n)) for n in steps[::-1]):
            best = _best_of(newest) if prefer_best else None
            return _first_readable([best] if best else []) or newest
        if steps == steps_in(root):
            break
    final = path / "model.safetensors"
    with suppress(TrainerError):  # it may be another program's
        return WeightsFile(final) if prefer_best and final.is_file() else None
    return None


def as_fault(checkpoint: Checkpoint, damage: str) -> str:
    return f"is damaged: {damage}" if checkpoint.path.exists() else "is missing"


def is_same_path(first: str | Path | None, second: str | Path | None) -> bool:
    paths = [hide_secrets(str(locate(each).resolve())) for each in (first, second) if each]
    return len(paths) == 2 and paths[0] == paths[1]


def _is_checkpoint(path: Location) -> bool:
    if (path / "checkpoints").is_dir():  # a run's folder may have any name
        return False
    return path.name.startswith("step-") and path.is_dir() or (path / "manifest.json").exists()


def _first_readable(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    return next((each for each in checkpoints if each.has_whole_state()), None)


def _best_of(newest: Checkpoint) -> Checkpoint | None:
    """The best checkpoint, if that is another one."""
    progress = newest.state["progress"]
    if progress["best_step"] in (None, progress["step"]):
        return None
    return checkpoint_at(newest.path.with_name(folder_name(progress["best_step"])))


def _listing(root: Location) -> object:
    """Differs once a checkpoint has come or gone, or has been saved again."""
    if not isinstance(root, Path):
        return root.files()
    return (steps_in(root), root.stat().st_mtime_ns) if root.is_dir() else None


def _newest_whole(
    root: Location, steps: list[int], world: World
) -> tuple[Checkpoint | None, dict[Location, str]]:
    """The newest checkpoint that verifies, and what is wrong with those after it."""
    damaged: dict[Location, str] = {}
    for step in reversed(steps):
        checkpoint = checkpoint_at(root / folder_name(step))
        if (damage := checkpoint.find_damage(world)) is None:
            return checkpoint, damaged
        damaged[checkpoint.path] = damage
    return None, damaged


def _report(root: Location, used: Checkpoint | None, damaged: dict[Location, str]) -> None:
    if used:
        for path, damage in damaged.items():
            warn(f"{path} is damaged: {damage}. Using {used.path.name}.")
    elif damaged:
        found = "; ".join(f"{path.name}: {damage}" for path, damage in damaged.items())
        raise TrainerError(
            f"Every checkpoint in {root} is damaged ({found}). Restore one from a backup, or "
            "start afresh with --overwrite."
        )
