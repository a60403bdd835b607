"""Requests to a store: each is retried through an outage, or fails with one clear message."""

import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from ..errors import TrainerError, require_extra
from ..messages import warn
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


class AccessDenied(StoreError):
    """The store refused the credentials, or its policy does not allow the request."""


def bucket_of(url: str) -> str:
    protocol, _, rest = url.partition("://")
    return f"{protocol}://{rest.partition('/')[0]}"


def request(
    url: str,
    action: Callable[[Any, str], T],
    retries: bool = True,
    before: Callable[[], None] = lambda: None,
    progress: Callable[[], int] = lambda: 0,
    may_be_silent: bool = False,
) -> T:
    """`action(filesystem, path)`, which must be safe to repeat.

    `before` is called ahead of each attempt. `progress` rises while a long one moves on. One
    that `may_be_silent` has no such sign of life, and is never given up as stalled.
    """
    bucket = bucket_of(url)
    with current_or_new_session() as session:
        timeout = session.timeout if retries else 0
        if bucket not in session.answered:
            timeout = min(timeout, FIRST_CONTACT_SECONDS)
        patience = _Patience(url, timeout, progress)
        stall_limit = math.inf if may_be_silent else max(timeout, SHORTEST_STALL_SECONDS)
        while True:
            before()
            filesystem = _client(session, bucket)
            attempt = partial(action, filesystem, path_in(filesystem, url))
            try:
                result = _unless_stalled(attempt, progress, stall_limit)
            except Exception as error:  # Each store's library has errors of its own.
                patience.wait_or_give_up(error)
                # A new client reads the credentials again, which may have been refreshed.
                session.clients.pop((bucket, os.getpid()), None)
            else:
                session.answered.add(bucket)
                return result


def path_in(filesystem: Any, url: str) -> str:
    return filesystem._strip_protocol(url)


class _Patience:
    """Decides, after each failure of one request, whether to try it again."""

    def __init__(self, url: str, timeout: float, progress: Callable[[], int]) -> None:
        self._url, self._timeout, self._progress = url, timeout, progress
        self._failures = 0
        self._failing_since: float | None = None
        self._furthest = 0

    def wait_or_give_up(self, error: Exception) -> None:
        cause = (str(error) or type(error).__name__).rstrip(".")
        bucket = bucket_of(self._url)
        self._failures += 1
        if fault := _lasting_fault(error, cause, self._url):
            raise StoreError(fault) from None
        # Credentials that have only expired may be renewed while the run waits.
        if _is_denial(error, cause) and "expired" not in cause.lower():
            if self._failures == 1:
                return
            raise AccessDenied(
                f"Access to {self._url} was refused ({cause}). Check the credentials on every "
                "node. A run lists, reads, writes and deletes in its --output_dir."
            ) from None

        # A transfer that has come further than before was not down in the meantime.
        if self._failing_since is None or self._progress() > self._furthest:
            self._failing_since = time.monotonic()
        self._furthest = max(self._furthest, self._progress())
        has_timed_out = time.monotonic() - self._failing_since >= self._timeout
        if has_timed_out or isinstance(error, _Stalled):
            raise StoreError(
                f"{bucket} kept failing for {self._timeout:g} s ({cause}). Check the network and "
                "the store's endpoint. --store_timeout sets how long a run waits for a store "
                "that has answered before."
            ) from None
        if self._failures == 1:
            warn(f"{bucket} has failed ({cause}). Retrying for {self._timeout:g} s.")
        time.sleep(min(0.125 * 2**self._failures, 4))


class _Stalled(Exception):
    """It is not retried, as the abandoned attempt could still overtake a later one."""


def _unless_stalled(attempt: Callable[[], T], progress: Callable[[], int], limit: float) -> T:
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


def _is_denial(error: Exception, cause: str) -> bool:
    if isinstance(error, PermissionError) or getattr(error, "code", None) in (401, 403):
        return True
    return "Credential" in type(error).__name__ or cause.startswith("Forbidden")


def _lasting_fault(error: Exception, cause: str, url: str) -> str | None:
    """The message for an error that no retry will cure."""
    if isinstance(error, FileNotFoundError):
        return f"Cannot find {url} ({cause}). Check the bucket's name: samestep never creates one."
    if isinstance(error, NotImplementedError | TypeError) or "Validation" in type(error).__name__:
        return f"Cannot use {url} ({cause.splitlines()[0]}). Check the URL."
    return None


def is_s3_url(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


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
    if is_s3_url(bucket):
        filesystem.retries = 1  # s3fs's retries, on top of botocore's, would outlast the timeout.
    return filesystem
