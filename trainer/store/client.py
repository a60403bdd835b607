"""Requests to a store: each is retried through an outage, or fails with one clear message."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from ..errors import TrainerError, require_extra
from ..messages import warn
from .atomic import DISK_IS_FULL
from .session import StoreSession, current_or_new_session

T = TypeVar("T")

FIRST_CONTACT_SECONDS = 20.0
"""A store that has never answered is more likely to be misnamed than to be down."""
SHORTEST_STALL_SECONDS = 20.0
"""A slow answer is not a failure, however short the timeout for failures is."""

_EXTRAS = {
    "s3": ("s3", "s3fs"),
    "s3a": ("s3", "s3fs"),
    "gs": ("gcs", "gcsfs"),
    "gcs": ("gcs", "gcsfs"),
}
"""For each protocol, the extra to install and the module that it brings."""


class StoreError(TrainerError):
    """The store failed. That says nothing about what it holds."""


def bucket_of(url: str) -> str:
    protocol, _, rest = url.partition("://")
    return f"{protocol}://{rest.partition('/')[0]}"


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
    bucket = bucket_of(url)
    with current_or_new_session() as session:
        filesystem = _client(session, bucket)
        timeout = session.timeout if retries else 0
        if bucket not in session.answered:
            timeout = min(timeout, FIRST_CONTACT_SECONDS)
        attempt = partial(action, filesystem, filesystem._strip_protocol(url))
        result = _retry(url, attempt, timeout, before, progress)
        session.answered.add(bucket)
    return result


def _retry(
    url: str,
    attempt: Callable[[], T],
    timeout: float,
    before: Callable[[], None],
    progress: Callable[[], object],
) -> T:
    bucket = bucket_of(url)
    first_failure_at: float | None = None
    pause = 0.25
    while True:
        before()
        try:
            return _unless_stalled(attempt, progress, max(timeout, SHORTEST_STALL_SECONDS))
        except Exception as error:  # Each store's library has errors of its own.
            cause = (str(error) or type(error).__name__).rstrip(".")
            if fault := _lasting_fault(error, cause, url):
                raise StoreError(fault) from None
            is_first_failure = first_failure_at is None
            if first_failure_at is None:
                first_failure_at = time.monotonic()
            has_timed_out = time.monotonic() - first_failure_at >= timeout
            if has_timed_out or isinstance(error, _Stalled):
                raise StoreError(
                    f"{bucket} kept failing for {timeout:g} s ({cause}). Check the network and "
                    "the store's endpoint. --store_timeout sets how long a run waits for a store "
                    "that has answered before."
                ) from None
            if is_first_failure:
                warn(f"{bucket} has failed ({cause}). Retrying for {timeout:g} s.")
        time.sleep(pause)
        pause = min(2 * pause, 4)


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
    last_progress = progress()
    idle_seconds = 0  # Counted and not timed, as this process may itself be frozen for a while.
    while not wait([outcome], timeout=1).done:
        now = progress()
        idle_seconds = idle_seconds + 1 if now == last_progress else 0
        last_progress = now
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


def _client(session: StoreSession, bucket: str) -> Any:
    key = (bucket, os.getpid())
    client = session.clients.get(key)
    if client is None:
        client = session.clients[key] = _connect(bucket)
    return client


def _connect(bucket: str) -> Any:
    import fsspec

    try:
        if extra := _EXTRAS.get(bucket.partition("://")[0]):
            require_extra(*extra)
        # fsspec's own cache would give a later run this run's credentials and endpoint.
        filesystem, _ = fsspec.core.url_to_fs(bucket, skip_instance_cache=True)
    except Exception as error:  # an unknown protocol, its package missing, or a refused login
        raise StoreError(f"Cannot open {bucket}: {error}") from None
    filesystem.dircache.use_listings_cache = False  # other processes write there too
    if is_s3(filesystem):
        filesystem.retries = 1  # s3fs's retries, on top of botocore's, would outlast the timeout.
    return filesystem
