"""--overwrite: the old run waits in a hidden folder until the new one has a checkpoint.

Each stage ends with one rename, so that `recover` can tell how far a killed launch came:

    .replacing/   the old run's files are being moved, in or out
    .replaced/    it holds the whole old run, and the folder's own files are the new run's
"""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..checkpoint.format import list_steps
from ..store.atomic import delete, discard, repair
from ..store.path import Location

OWN_NAMES = (
    *("checkpoints", "model.safetensors", "export", "task", "metrics.jsonl", "curves.png"),
    *("predictions.csv", "predictions.png", "eval.json", "tensorboard", "wandb", "profile"),
    *("config.yaml", "run.json"),
)
"""All that a run writes. A new run begins only where none of them exists."""


def read_info(folder: Location) -> dict[str, Any]:
    """The content of run.json, if that is a run's."""
    with suppress(OSError, ValueError):
        info = json.loads((folder / "run.json").read_bytes())
        if isinstance(info, dict) and re.fullmatch(r"[0-9a-f]{12}", str(info.get("id"))):
            return info
    return {}


def holds_a_run(folder: Location) -> bool:
    return bool(read_info(folder)) or any(folder.glob("checkpoints/step-*/manifest.json"))


def written_by_run(folder: Path) -> list[Path]:
    """What the folder's run is known to have written, with run.json last."""
    return own_files(folder) if holds_a_run(folder) else []


def own_files(folder: Path) -> list[Path]:
    own = re.compile(r"(damaged-|\.\w+-)?step-\d{8,}(-\d+)?")
    paths = [path for path in folder.glob("checkpoints/*") if own.fullmatch(path.name)]
    info = read_info(folder)
    has_export = info.get("exported", "finished" in info)
    if info.get("logged"):
        paths.append(folder / "logged")
    # checkpoints/ may also hold a user's files, and export/ may be the user's altogether.
    left_out = {"checkpoints"} if has_export else {"checkpoints", "export"}
    paths += [folder / name for name in OWN_NAMES if name not in left_out]
    return [path for path in paths if path.exists()]


def set_aside(folder: Path) -> None:
    (folder / ".replacing").mkdir()
    _move(written_by_run(folder), folder, folder / ".replacing")
    (folder / ".replacing").rename(folder / ".replaced")


def drop_old_run(folder: Path) -> None:
    if (folder / ".replaced").exists():
        discard(folder / ".replaced")


def restore_old_run(folder: Path) -> bool:
    """Put back the run that was set aside. Returns whether there was one."""
    moving = folder / ".replacing"
    if (folder / ".replaced").exists():
        for path in written_by_run(folder):
            discard(path)
        (folder / ".replaced").rename(moving)
    if not moving.exists():
        return False
    rest = [path for path in moving.iterdir() if path.name != "checkpoints"]
    _move([*moving.glob("checkpoints/*"), *rest], moving, folder)
    delete(moving)
    return True


def recover(folder: Path) -> bool:
    """Finish or undo an overwrite, under the folder's lock. Returns whether it was undone."""
    repair(folder)
    repair(folder / "checkpoints")
    if list_steps(folder / "checkpoints"):
        drop_old_run(folder)
    return restore_old_run(folder)


def needs_recovery(folder: Location) -> bool:
    if not isinstance(folder, Path):
        return False
    patterns = (".replaced", ".replacing", "checkpoints/.earlier-*")
    return any(any(folder.glob(pattern)) for pattern in patterns)


def surviving_run(folder: Path) -> Path:
    """For a reader without the lock: where the run is that `recover` would keep."""
    is_undone = (folder / ".replaced").is_dir() and not list_steps(folder / "checkpoints")
    return folder / ".replaced" if is_undone else folder


def _move(paths: list[Path], source: Path, destination: Path) -> None:
    for path in paths:
        target = destination / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.move(path, target)  # a rename, unless checkpoints/ leads to another disk
