"""What run.json says of a launch: enough to repeat it, and to recognise it when it is restarted."""

import hashlib
import json
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config import TrainConfig, stored_command, stored_settings
from ..distributed.membership import is_restart
from ..version import __version__

Launch = dict[str, str | None]
"""What tells a launch from any other: its job's ids, and a digest of its command."""


def this_launch(config: TrainConfig) -> Launch:
    """One job may start many runs, so its id alone does not tell which is being restarted."""
    settings = stored_settings(config) | {"output_dir": None, "overwrite": config.overwrite}
    command = re.sub(
        r" at 0x\w+", "", json.dumps([stored_command(config), settings])
    )  # an object's address
    return {
        "slurm": os.environ.get("SLURM_JOB_ID"),
        "torchrun": os.environ.get("TORCHELASTIC_RUN_ID"),
        "command": hashlib.sha256(command.encode()).hexdigest(),
    }


def restarts(earlier: object, launch: Launch) -> bool:
    """Whether `launch` is the `earlier` one, started again by a launcher or a scheduler."""
    if not is_restart() or not isinstance(earlier, dict):
        return False
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"  # under a new torchrun
    names = ("slurm", "command") if is_requeued else launch
    return all(earlier.get(name) == launch[name] for name in names)


def description_of(config: TrainConfig) -> dict[str, Any]:
    return {"command": stored_command(config), "versions": _versions(), "git_commit": _git_commit()}


def _versions() -> dict[str, str]:
    versions = {"samestep": __version__, "python": platform.python_version()}
    for name in ("torch", "numpy", "deepspeed", "transformers", "peft"):
        if sys.modules.get(name):
            versions[name] = str(sys.modules[name].__version__)
    return versions


def _git_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        project = Path(sys.argv[0]).resolve().parent
        found = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=5)
        return found.stdout.strip() or None
    return None
