"""Which of a folder's files are its run's. Only these are ever moved or deleted."""

import json
import re
from contextlib import suppress
from typing import Any

from ..store import tree
from ..store.path import Location
from .export_folder import exported_files, is_as_exported

RESULTS = (
    "eval.json",
    "evaluations.jsonl",
    "predictions.csv",
    "predictions.json",
    "predictions.png",
)
OWN_NAMES = (
    *("checkpoints", "model.safetensors", "export", "task", "metrics.jsonl", "curves.png"),
    *RESULTS,
    *("tensorboard", "wandb", "profile", "config.yaml", "run.json"),
)
"""All that a run writes. A new run begins only where none of them exists."""

_CHECKPOINT = re.compile(r"(damaged-|\.\w+-)?step-\d{8,}(-\d+)?")


def read_info(folder: Location) -> dict[str, Any]:
    """The content of run.json, if that is a run's."""
    with suppress(OSError, json.JSONDecodeError, UnicodeDecodeError):
        info = json.loads((folder / "run.json").read_bytes())
        if isinstance(info, dict) and re.fullmatch(r"[0-9a-f]{12}", str(info.get("id"))):
            return info
    return {}


def holds_a_run(folder: Location) -> bool:
    return bool(read_info(folder)) or any(folder.glob("checkpoints/step-*/manifest.json"))


def written_by_run(folder: Location) -> list[str]:
    """The files and folders that the run is known to have written, with run.json last."""
    if not holds_a_run(folder):
        return []
    info, present = read_info(folder), tree.names_in(folder)
    # checkpoints/ and export/ may also hold a user's files.
    checkpoints = filter(_CHECKPOINT.fullmatch, tree.names_in(folder / "checkpoints"))
    names = [f"checkpoints/{name}" for name in checkpoints]
    for name, digest in exported_files(info, folder / "export").items():
        if is_as_exported(folder / "export" / name, digest):
            names.append(f"export/{name}")
    replays = filter(re.compile(r"step-\d+").fullmatch, tree.names_in(folder / "replay"))
    names += [f"replay/{name}" for name in replays]
    if info.get("logged") and "logged" in present:
        names.append("logged")
    whole = [name for name in OWN_NAMES if name not in ("checkpoints", "export")]
    return names + [name for name in whole if name in present]
