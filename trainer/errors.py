"""How the library tells its user that something is wrong, or worth knowing."""

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_is_quiet = False
_EXTRAS = {
    "deepspeed": ("deepspeed",),
    "tensorboard": ("tensorboard",),
    "speech": ("transformers", "soundfile", "jiwer"),
    "fp8": ("torchao",),
    "hf": ("transformers", "peft", "datasets"),
}
_PASSWORD = re.compile(r"^(://[^/@:]*:)(?!\d+/)[^@]+@")
_SIGNED_QUERY = re.compile(
    r"(?i)\?(?:.*&)?[\w-]*(?:sig|signature|token|credential|secret|key|keyid)=.*?(?=[.,:)]*$)"
)


class TrainerError(ValueError):
    """A fault that the user can mend. The command line shows the message without a traceback."""

    def __str__(self) -> str:
        return hide_secrets(super().__str__())


class Interrupted(SystemExit):
    """A signal stopped the run, which has been saved. The exit code is 128 plus the signal."""


@contextmanager
def quietly(is_quiet: bool) -> Iterator[None]:
    """If so, only notices and warnings are printed in here."""
    global _is_quiet
    before, _is_quiet = _is_quiet, is_quiet
    try:
        yield
    finally:
        _is_quiet = before


def hide_secrets(text: str) -> str:
    """Take the password, and a signed link's query, out of each URL in `text`."""

    def hide(url: re.Match[str]) -> str:
        return _SIGNED_QUERY.sub("?HIDDEN", _PASSWORD.sub(r"\1HIDDEN@", url[0]))

    return re.sub(r"://[^\s'\"]+", hide, text)


def notify(message: str) -> None:
    """Print a line once for the whole job, without tearing the progress bar."""
    if _is_quiet and not message.startswith(("Notice", "Warning")):
        # A report on the data has these among its lines.
        message = "\n".join(re.findall(r"^ +((?:Notice|Warning|left out).*)", message, re.M))
    if os.environ.get("RANK", "0") == "0" and (message or not _is_quiet):
        _bar_class().write(hide_secrets(message), file=sys.stdout)
        sys.stdout.flush()


notify_once = cache(notify)


def progress_bar(**options: Any) -> Any:
    """For rank 0, in a terminal or a notebook. Elsewhere, None."""
    if _is_quiet or os.environ.get("RANK", "0") != "0":
        return None
    if _is_in_a_notebook():  # which shows stderr in red
        return _bar_class()(file=sys.stdout, **options)
    return _bar_class()(dynamic_ncols=True, **options) if sys.stderr.isatty() else None


def _is_in_a_notebook() -> bool:
    return type(sys.stdout).__module__.startswith(("ipykernel.", "google.colab"))


def _bar_class() -> Any:
    has_widgets = _is_in_a_notebook() and importlib.util.find_spec("ipywidgets")
    return importlib.import_module("tqdm.notebook" if has_widgets else "tqdm").tqdm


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
