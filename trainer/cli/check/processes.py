"""Start the user's command again, in the processes that make check mode's runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

from ...errors import TrainerError
from .record import Record

FOLDER_VARIABLE = "SAMESTEP_CHECK"
"""The environment variable that tells such a process the folder for its records."""
REQUESTED_RUNS = "requested.json"
"""The file in that folder with the names of the runs that the two ranks are to make."""
CURRENT_RUN = "running"
"""The file with the name of the latest run to have started, which tells whose crash it was."""

_TWO_RANKS = [
    str(Path(__file__).parents[2] / "launch.py"),
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def launch_one_process(folder: Path) -> None:
    """Every row needs one of these runs, so a crash here ends the check."""
    (folder / CURRENT_RUN).write_text("start")
    error = _run_users_command(folder, launcher=[])
    if error:
        crashed = (folder / CURRENT_RUN).read_text()
        raise TrainerError(f'The run "{crashed}" failed:\n{error}')


def launch_two_ranks(folder: Path, names: list[str]) -> None:
    """One launch makes all the named runs. After a crash, another makes those that are left."""
    while names:
        (folder / REQUESTED_RUNS).write_text(json.dumps(names))
        (folder / CURRENT_RUN).write_text(names[0])
        error = _run_users_command(folder, launcher=_TWO_RANKS)
        if not error:
            return
        crashed = (folder / CURRENT_RUN).read_text()
        Record(crash=error).save(folder, crashed)
        names = names[names.index(crashed) + 1 :]


def _run_users_command(folder: Path, launcher: list[str]) -> str | None:
    """Returns the end of the command's error output, if it fails."""
    environment = {
        **os.environ,
        FOLDER_VARIABLE: str(folder),
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    # Rounding depends on the number of threads, so one process gets as many as each of two ranks.
    threads = max(1, (os.cpu_count() or 2) // 2)
    environment.setdefault("OMP_NUM_THREADS", str(threads))

    command = [sys.executable, *launcher, *sys.argv]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode == 0:
        return None
    return done.stderr.strip()[-6000:] or f"exit code {done.returncode}"
