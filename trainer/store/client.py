"""Requests to a store: each is retried through an outage, or fails with one clear message."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache, partial
from typing import Any, TypeVar

from ..errors import TrainerError, require_extra
from ..messages import warn
from .atomic import DISK_IS_FULL

T = TypeVar("T")

FIRST_CONTACT_SECONDS = 20.0
"""A store that has never answered is more likely to be misnamed than to be down."""
SHORTEST_STALL_SECONDS = 20.0
"""However little patience there is for failures, a slow answer is not one."""

_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), ("s3", "s3fs")),
    **dict.fromkeys(("gs", "gcs"), ("gcs", "gcsfs")),
}
_outage_seconds = 120.0
_answered: set[str] = set()


class StoreError(TrainerError):
    """The store failed. That says nothing about what it holds."""


def allow_outages(seconds: float) -> None:
    global _outage_seconds
    _outage_seconds = seconds


def request(
    url: str,
    action: Callable[[Any, str], T],
    retries: bool = True,
    before: Callable[[], None] = lambda: None,
    progress: Callable[[], object] = lambda: None,
) -> T:
    """`action(filesystem, path)`, which must be safe to repeat.

    `before` is called ahead of each attempt. `progress` changes while a long one moves on.
    """
    protocol, _, rest = url.partition("://")
    bucket = f"{protocol}://{rest.partition('/')[0]}"
    filesystem = _connect(bucket, os.getpid())
    attempt = partial(action, filesystem, filesystem._strip_protocol(url))
    patience = _outage_seconds if retries else 0
    if bucket not in _answered:
        patience = min(patience, FIRST_CONTACT_SECONDS)
    failed_at, pause = None, 0.25
    while True:
        before()
        try:
            result = _unless_stalled(attempt, progress, max(patience, SHORTEST_STALL_SECONDS))
        except Exception as error:  # each store's library has errors of its own
            cause = (str(error) or type(error).__name__).rstrip(".")
            if fault := _lasting_fault(error, cause, url):
                raise StoreError(fault) from None
            is_first, failed_at = not failed_at, failed_at or time.monotonic()
            if isinstance(error, _Stalled) or time.monotonic() - failed_at >= patience:
                raise StoreError(
                    f"{bucket} kept failing for {patience:g} s ({cause}). Check the network and "
                    "the store's endpoint. --store_timeout sets how long a run waits for a store "
                    "that has answered before."
                ) from None
            if is_first:
                warn(f"{bucket} has failed ({cause}). Retrying for {patience:g} s.")
            time.sleep(pause)
            pause = min(2 * pause, 4)
        else:
            _answered.add(bucket)
            return result


class _Stalled(Exception):
    """It is not retried, as the abandoned attempt could still overtake a later one."""


def _unless_stalled(attempt: Callable[[], T], progress: Callable[[], object], limit: float) -> T:
    """A frozen server leaves its connections open, and an upload would wait on one for ever."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(attempt())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a pool's thread would hold up the exit
    last, idle_seconds = progress(), 0  # counted, not timed: this process may itself be frozen
    while not wait([outcome], timeout=1).done:
        now = progress()
        last, idle_seconds = now, idle_seconds + 1 if now == last else 0
        if idle_seconds >= limit:
            raise _Stalled("it does not answer")
    return outcome.result()


def is_s3(filesystem: Any) -> bool:
    return hasattr(filesystem, "call_s3")


def _lasting_fault(error: Exception, cause: str, url: str) -> str | None:
    """The message for an error that no retry will cure."""
    is_denied = isinstance(error, PermissionError) or getattr(error, "code", None) in (401, 403)
    if is_denied or "Credential" in type(error).__name__ or cause.startswith("Forbidden"):
        return (
            f"Access to {url} was refused ({cause}). Check the credentials on every node. A run "
            "lists, reads, writes and deletes in its --output_dir."
        )
    if isinstance(error, FileNotFoundError):
        return f"Cannot find {url} ({cause}). Check the bucket's name: samestep never creates one."
    if isinstance(error, OSError) and error.errno in DISK_IS_FULL:
        return f"No room to copy {url} ({cause}). SAMESTEP_CACHE says where local copies go."
    if isinstance(error, NotImplementedError | TypeError) or "Validation" in type(error).__name__:
        return f"Cannot use {url} ({cause.splitlines()[0]}). Check the URL."
    return None


@cache
def _connect(bucket: str, process: int) -> Any:
    """For each `process`, as a client does not survive a fork."""
    import fsspec

    try:
        if extra := _EXTRAS.get(bucket.partition("://")[0]):
            require_extra(*extra)
        filesystem, _ = fsspec.core.url_to_fs(bucket, skip_instance_cache=True)
    except Exception as error:  # an unknown protocol, its package missing, or a refused login
        raise StoreError(f"Cannot open {bucket}: {error}") from None
    filesystem.dircache.use_listings_cache = False  # other processes write there too
    if is_s3(filesystem):
        filesystem.retries = 1  # on top of botocore's and ours, they would outlast any limit
    return filesystem
