"""--overwrite, on a disk or in a store: the old run waits aside until the new one is complete.

    .replaced/         the old run, whole. If its successor is overwritten too: .replaced-2/
    .replaced.moving   its files are on their way in or out, and belong back in the run's folder

Only the holder of the folder's lock changes these.
"""

import re
from pathlib import Path

from ..checkpoint.directory import steps_in
from ..store import tree
from ..store.path import Location
from .contents import read_info, written_by_run
from .export_folder import remove_empty_folders

_MOVING = ".moving"


def old_runs(folder: Location) -> list[Location]:
    """Those that wait aside, the latest last."""
    names = filter(re.compile(r"\.replaced(-\d+)?").fullmatch, tree.names_in(folder))
    return [folder / name for name in sorted(names, key=lambda name: (len(name), name))]


def set_aside(folder: Location) -> None:
    taken = [run.name for run in old_runs(folder)]
    number = int(taken[-1].partition("-")[2] or 1) + 1 if taken else 1
    aside = folder / (".replaced" if number == 1 else f".replaced-{number}")
    names = written_by_run(folder)
    for name in names:
        tree.require_writable((folder / name).parent)
        tree.require_writable(folder / name)
    tree.write(_mark_of(aside), b"")
    for name in names:
        tree.move(folder / name, aside / name)
    tree.remove(_mark_of(aside))
    if isinstance(folder, Path):
        exported = [name.removeprefix("export/") for name in names if name.startswith("export/")]
        remove_empty_folders(folder / "export", exported)


def restore_old_run(folder: Location) -> None:
    """Delete the new run, and put back the one that it replaced."""
    aside = old_runs(folder)[-1]
    for name in written_by_run(folder):
        tree.remove(folder / name)
    tree.write(_mark_of(aside), b"")
    _move_back(aside)


def settle(folder: Location) -> bool:
    """Bring the folder to rest, wherever a launch ended. Returns whether an old run is back."""
    if interrupted := _interrupted_move(folder):
        _move_back(interrupted)
        return True
    waiting = old_runs(folder)
    if waiting and _is_complete(folder):
        for run in waiting:
            tree.remove(run)
    elif waiting and not steps_in(folder / "checkpoints"):
        restore_old_run(folder)
        return True
    return False


def hides_its_run(folder: Location) -> bool:
    """Whether `settle` would bring an old run back."""
    if _interrupted_move(folder):
        return True
    if not old_runs(folder) or _is_complete(folder):
        return False
    return not steps_in(folder / "checkpoints")


def surviving_run(folder: Location) -> Location:
    """For a reader without the lock: where the run is that `settle` would keep."""
    if hides_its_run(folder):
        for run in old_runs(folder)[-1:]:
            if steps_in(run / "checkpoints"):
                return run
    return folder


def _is_complete(folder: Location) -> bool:
    return "finished" in read_info(folder)


def _mark_of(aside: Location) -> Location:
    return aside.with_name(aside.name + _MOVING)


def _interrupted_move(folder: Location) -> Location | None:
    for name in tree.names_in(folder):
        if name.startswith(".replaced") and name.endswith(_MOVING):
            return folder / name.removesuffix(_MOVING)
    return None


def _move_back(aside: Location) -> None:
    if aside.exists():
        tree.move(aside, aside.parent)
    tree.remove(_mark_of(aside))
