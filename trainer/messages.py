"""What the library prints: progress, notices and warnings. Only rank 0 prints them."""

import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .redaction import hide_secrets

if TYPE_CHECKING:
    from tqdm import tqdm

NOTICE = logging.INFO + 5
"""The level of something that is worth knowing, but is not wrong."""

_PREFIXES = {NOTICE: "Notice: ", logging.WARNING: "Warning: "}


class _Console(logging.Handler):
    """Prints through tqdm, so that a message does not tear the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if _is_first_rank():
            text = _PREFIXES.get(record.levelno, "") + record.getMessage()
            _bar_class().write(hide_secrets(text), file=sys.stdout)
            sys.stdout.flush()


class _Repeats(logging.Filter):
    """Holds back the repeats of a message that was given with `once`."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not vars(record).get("once"):
            return True
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new


_logger = logging.getLogger(__package__)
_logger.setLevel(logging.INFO)
_logger.addHandler(_Console())
_logger.propagate = False


def notify(message: str) -> None:
    """Print a line once for the whole job, unless the run is --quiet."""
    _log(logging.INFO, message, once=False)


def notice(message: str, once: bool = False) -> None:
    """Print "Notice: ...". With `once`, the same text is not repeated within a run."""
    _log(NOTICE, message, once)


def warn(message: str, once: bool = False) -> None:
    """Print "Warning: ...". With `once`, the same text is not repeated within a run."""
    _log(logging.WARNING, message, once)


@contextmanager
def messages_of_a_run(is_quiet: bool) -> Iterator[None]:
    """Each run has its own level and its own memory of what it has said."""
    level_before = _logger.level
    repeats = _Repeats()
    _logger.setLevel(NOTICE if is_quiet else logging.INFO)
    _logger.addFilter(repeats)
    try:
        yield
    finally:
        _logger.removeFilter(repeats)
        _logger.setLevel(level_before)


@contextmanager
def messages_muted() -> Iterator[Callable[[str], None]]:
    """Around a run that only repeats another. What is said through the result still shows."""
    let_through: list[str] = []

    def is_shown(record: logging.LogRecord) -> bool:
        return record.msg in let_through

    def say(message: str) -> None:
        let_through[:] = [message]
        notify(message)

    _logger.addFilter(is_shown)
    try:
        yield say
    finally:
        _logger.removeFilter(is_shown)


def progress_bar(**options: Any) -> "tqdm | None":
    """A bar for rank 0, in a terminal or a notebook. Elsewhere there is none."""
    is_quiet = _logger.level > logging.INFO
    if is_quiet or not _is_first_rank():
        return None
    if _is_in_a_notebook():
        # A notebook shows stderr, which is tqdm's default, in red.
        return _bar_class()(file=sys.stdout, **options)
    if sys.stderr.isatty():
        return _bar_class()(dynamic_ncols=True, **options)
    return None


def _log(level: int, message: str, once: bool) -> None:
    # Hydra and others call `dictConfig`, which disables every logger that exists by then, and
    # programs call `logging.disable` to quieten other libraries. Neither may hide a warning.
    _logger.disabled = False
    if level >= _logger.level:
        extra = {"once": once}
        _logger.handle(
            _logger.makeRecord(_logger.name, level, "", 0, message, (), None, extra=extra)
        )


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _is_in_a_notebook() -> bool:
    return type(sys.stdout).__module__.startswith(("ipykernel.", "google.colab"))


def _bar_class() -> "type[tqdm]":
    has_widgets = _is_in_a_notebook() and importlib.util.find_spec("ipywidgets")
    return importlib.import_module("tqdm.notebook" if has_widgets else "tqdm").tqdm
