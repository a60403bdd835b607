"""How the library tells its user that something is wrong, or worth knowing."""

import importlib.util
import os
import subprocess
import sys

_EXTRAS = {
    "deepspeed": ("deepspeed",),
    "tensorboard": ("tensorboard",),
    "hf": ("transformers", "peft", "datasets"),
}


class TrainerError(ValueError):
    """A fault that the user can mend. The command line shows the message without a traceback."""


class Interrupted(SystemExit):
    """A signal stopped the run, which has been saved. The exit code is 128 plus the signal."""


def notify(message: str) -> None:
    """Print a line once for the whole job, without tearing the progress bar."""
    if os.environ.get("RANK", "0") == "0":
        from tqdm import tqdm

        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


def require_extra(extra: str, *packages: str) -> None:
    """Make sure that an extra, or just these `packages` of it, is there, or say how to get it."""
    missing = [name for name in packages or _EXTRAS[extra] if not importlib.util.find_spec(name)]
    if not missing:
        return
    # The launch scripts set this only when they run the environment that they made themselves.
    installer = os.environ.get("SAMESTEP_INSTALLER")
    if installer and subprocess.run([sys.executable, installer, *missing]).returncode == 0:
        importlib.invalidate_caches()
        return
    raise TrainerError(
        f"This run needs {', '.join(missing)}, which {sys.executable} does not have. "
        f"In the project's folder, run: pip install '.[{extra}]'"
    )
