"""Find the checkpoint to resume from or to evaluate, passing over damaged ones."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoint.directory import CheckpointDirectory, steps_in
from ..checkpoint.format import Checkpoint, folder_name
from ..checkpoint.weights_file import WeightsFile
from ..config import TrainConfig
from ..distributed.world import World
from ..errors import TrainerError
from ..messages import warn
from ..redaction import hide_secrets
from ..store.path import Location, StorePath, locate
from .contents import read_info
from .folder import recover_if_abandoned
from .overwrite import surviving_run

Weights = Checkpoint | WeightsFile

_ATTEMPTS = 20
REWOUND = ".rewound"
"""In a branch's folder, until its first save: the runs that have rebuilt its starting point."""


def find_resume_point(
    directory: CheckpointDirectory | Path, config: TrainConfig, world: World
) -> Checkpoint | None:
    """This run's newest whole checkpoint, or else the one that `resume_from` names."""
    directory = CheckpointDirectory(directory) if isinstance(directory, Path) else directory
    root = directory.root
    own, damaged = _newest_whole(root, world.on_main(directory.steps), world)
    _report(root, own, damaged)
    for setting in ("resume_from", "init_from", "rewind_to"):
        asked = getattr(config, setting)
        if not own or not asked or asked == own.settings[setting]:
            continue
        if setting == "rewind_to" or not is_same_path(asked, own.settings[setting]):
            raise TrainerError(
                f"{root.parent} already holds a run that did not begin with --{setting} "
                f"{asked}. Use another --output_dir, or drop --{setting} to continue that run."
            )
    world.on_main(partial(directory.set_aside, list(damaged)))
    if own:
        return _with_settings(own, world.on_main(partial(_export_settings, own)))
    if not config.resume_from:
        return None
    found = open_weights(branch_point(partial(getattr, config)), world, use_best=False)
    if isinstance(found, WeightsFile):
        raise TrainerError(f"{found.path} holds weights alone. Use --init_from for those.")
    return found


def branch_point(setting: Callable[[str], Any]) -> Location:
    """What `resume_from` names, or with `rewind_to` the checkpoint of that step."""
    parent, step = locate(setting("resume_from")), str(setting("rewind_to"))
    if not step.isdigit():
        return parent
    name = f"checkpoints/{folder_name(int(step))}"
    rebuilt = locate(setting("output_dir") or "") / REWOUND / step / name
    return rebuilt if setting("output_dir") and rebuilt.is_dir() else parent / name


def open_weights(path: Location, world: World, use_best: bool | None = None) -> Weights:
    """A file, a checkpoint, or a run's best or newest checkpoint. None leaves that to the run."""
    if _is_file(path):
        return WeightsFile(path, world)
    if _is_checkpoint(path):
        if damage := (named := Checkpoint(path)).find_damage(world):
            raise TrainerError(f"{path} is damaged: {damage}. Choose another checkpoint.")
        return named
    world.on_main(partial(recover_if_abandoned, path))
    root = path / "checkpoints"
    for _ in range(_ATTEMPTS):
        listing = world.on_main(partial(_listing, root))
        newest, damaged = _newest_whole(root, world.on_main(partial(steps_in, root)), world)
        choices = world.on_main(partial(_export_settings, newest)) if newest else {}
        best = _best_of(newest, choices, use_best) if newest else None
        best_damage = best.find_damage(world) if best else None
        # What looks like damage may be a run that is training, and rotating its checkpoints.
        if not (damaged or best_damage) or listing == world.on_main(partial(_listing, root)):
            break
    _report(root, newest, damaged)
    if newest is None:
        if (path / "model.safetensors").is_file():
            return WeightsFile(path / "model.safetensors", world)
        if path.parent.name == "checkpoints" and (steps := steps_in(path.parent)):
            raise TrainerError(
                f"There is no checkpoint {path}. That run has kept those of the steps {steps}. "
                "A branch can begin after any other step, with --resume_from and --rewind_to."
            )
        raise TrainerError(
            f"There is no checkpoint in {path}. Name a run's folder, or train first."
        )
    if best and best_damage:
        warn(
            f"the best checkpoint, {best.path}, {as_fault(best, best_damage)}. "
            f"Using {newest.path.name}."
        )
        best = None
    return _with_settings(best or newest, choices)


def peek_weights(path: Location, use_best: bool | None = None) -> Weights | None:
    """What `open_weights` will most likely find, without a world and without reading tensors."""
    if _is_file(path):
        return WeightsFile(path)
    if checkpoint := peek_checkpoint(path, use_best):
        return checkpoint
    final = path / "model.safetensors"
    with suppress(TrainerError):  # it may be another program's
        return WeightsFile(final) if final.is_file() else None
    return None


def peek_checkpoint(path: Location, use_best: bool | None = False) -> Checkpoint | None:
    """The same for a checkpoint or a run's folder, by default the one that a resume will take."""
    if _is_checkpoint(path):
        return _first_readable([Checkpoint(path)])
    root = surviving_run(path) / "checkpoints"
    for _ in range(_ATTEMPTS):
        steps = steps_in(root)
        if newest := _first_readable(Checkpoint(root / folder_name(n)) for n in steps[::-1]):
            choices = _export_settings(newest)
            best = _best_of(newest, choices, use_best)
            return _with_settings(_first_readable([best] if best else []) or newest, choices)
        if steps == steps_in(root):
            break
    return None


def as_fault(checkpoint: Checkpoint, damage: str) -> str:
    return f"is damaged: {damage}" if checkpoint.path.exists() else "is missing"


def is_same_path(first: str | Path | None, second: str | Path | None) -> bool:
    paths = [hide_secrets(str(locate(each).resolve())) for each in (first, second) if each]
    return len(paths) == 2 and paths[0] == paths[1]


def _is_file(path: Location) -> bool:
    """A policy may allow what is inside a store's folder, and not the folder's own name."""
    if isinstance(path, StorePath) and not path.is_link and path.is_dir():
        return False
    return path.is_file()


def _is_checkpoint(path: Location) -> bool:
    if (path / "checkpoints").is_dir():  # a run's folder may have any name
        return False
    return path.name.startswith("step-") and path.is_dir() or (path / "manifest.json").exists()


def _first_readable(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    return next((each for each in checkpoints if each.has_whole_state()), None)


def _export_settings(newest: Checkpoint) -> dict[str, Any]:
    """Those that the run has now. A finished run may have got others since its last save."""
    finished = read_info(newest.run_folder).get("finished", {})
    if finished.get("step") == newest.step and "weights_step" in finished:
        return finished["settings"]
    return newest.state["export_settings"]


def _with_settings(checkpoint: Checkpoint, settings: dict[str, Any]) -> Checkpoint:
    state = checkpoint.state
    changed = [name for name in settings if state["settings"].get(name) != settings[name]]
    state["left_at_default"] = [name for name in state["left_at_default"] if name not in changed]
    state["settings"] |= settings
    return checkpoint


def _best_of(
    newest: Checkpoint, export_settings: dict[str, Any], use_best: bool | None
) -> Checkpoint | None:
    """The best checkpoint, if that is wanted and is another one."""
    if use_best is None:
        use_best = export_settings.get("use_best")
    best_step = newest.state["progress"]["best_step"]
    if use_best is False or best_step in (None, newest.step):
        return None
    return Checkpoint(newest.path.with_name(folder_name(best_step)))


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
        checkpoint = Checkpoint(root / folder_name(step))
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
