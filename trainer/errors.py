"""The errors that a user can mend."""

import importlib.util
import os
import subprocess
import sys

from .redaction import hide_secrets

_EXTRAS = {
    "deepspeed": ("deepspeed",),
    "tensorboard": ("tensorboard",),
    "speech": ("transformers", "soundfile", "jiwer"),
    "fp8": ("torchao",),
    "hf": ("transformers", "peft", "datasets"),
}


class TrainerError(ValueError):
    """A fault that the user can mend. The command line shows the message without a traceback."""

    def __str__(self) -> str:
        return hide_secrets(super().__str__())


class AuditError(TrainerError):
    """An audit has found that the program breaks a promise, on any backend that splits its work."""


class NotDeterministic(TrainerError):
    """--deterministic cannot keep its promise with this model or this layout."""


class ShardError(TrainerError):
    """A shard cannot be read. All ranks raise this together, between two steps."""


class Interrupted(SystemExit):
    """A signal stopped the run, which has been saved. The exit code is 128 plus the signal."""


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
