"""What one run remembers about stores. It is set up as the run begins, and dropped as it ends.

The public `local_copy(url)` takes no context, so the session must be reachable from anywhere. It
is a module's variable and not a `ContextVar`, because the thread that saves in the background and
the threads of a user's dataset belong to the run too. A forked loader worker gets a copy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch.utils.data import get_worker_info

from .scratch import Scratch

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

DEFAULT_TIMEOUT = 120.0


@dataclass(eq=False)
class StoreSession:
    timeout: float = DEFAULT_TIMEOUT
    """The seconds for which a failing request is retried."""
    answered: set[str] = field(default_factory=set)
    """The buckets that have answered a request, and so are known to exist."""
    clients: dict[tuple[str, int], "AbstractFileSystem"] = field(default_factory=dict)
    """By bucket and process id, as a client does not survive a fork. Each holds credentials."""
    copies: dict[str, str] = field(default_factory=dict)
    """What `local_copy` has returned for each source, so that data cannot change within a run."""
    scratch: set[Scratch] = field(default_factory=set)
    """Folders of downloaded files, which are deleted when the run ends."""


_open_sessions: list[StoreSession] = []
"""The innermost is last. There are several if a callback starts a run of its own."""


@contextmanager
def store_session(timeout: float = DEFAULT_TIMEOUT) -> Iterator[StoreSession]:
    """Enter this around each run."""
    session = StoreSession(timeout)
    if outer := current_session():
        # The outer run may be saving in the background, and must not lose patience with its store.
        session.answered = outer.answered
    _open_sessions.append(session)
    try:
        yield session
    finally:
        _open_sessions.remove(session)
        session.clients.clear()
        session.scratch.clear()


def current_session() -> StoreSession | None:
    if not _open_sessions and get_worker_info() is not None:
        # A loader worker that was spawned has inherited no session. It may ask for a copy with
        # each sample, so it gets one that lasts as long as the worker.
        _open_sessions.append(StoreSession())
    innermost = _open_sessions[-1:]  # One read, as another thread may be ending the session.
    return innermost[0] if innermost else None


@contextmanager
def current_or_new_session(timeout: float = DEFAULT_TIMEOUT) -> Iterator[StoreSession]:
    """For work that may also be done outside a run, where it has a session to itself."""
    if session := current_session():
        yield session
    else:
        with store_session(timeout) as session:
            yield session
