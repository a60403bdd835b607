"""A lock for a store that has none. It needs no clocks that agree, and no conditional write.

Each holder has an object of its own, numbered one above the last, which it rewrites every few
seconds. A newcomer watches it: if it changes, its holder is alive, and if it does not, it expires.
"""

import itertools
import json
import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import TrainerError
from ..messages import notice
from .client import StoreError
from .path import StorePath

SECONDS_TO_RENEW = 5.0
SECONDS_TO_EXPIRE = 30.0


class Lease:
    def __init__(self, guarded: StorePath) -> None:
        self._guarded = guarded
        self._folder = guarded / ".lease"
        self._renewals = itertools.count()
        self._is_over = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> "Lease":
        while not self._try_to_take():
            time.sleep(random.SystemRandom().random())
        self._renewing.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._renewing.join(SECONDS_TO_RENEW)
        if self._renewing.is_alive():  # The store is down, and the lease will expire by itself.
            return
        with suppress(StoreError):
            if _number(self.own.name) == 0:
                self.own.unlink(retries=False)
            else:
                # The object stays, so that its number outranks an earlier holder that wakes up.
                self.own.write_bytes(b"null", retries=False)

    def confirm(self) -> None:
        """Before a write that counts: this process may have been frozen or cut off for long."""
        if self._is_over.is_set():
            raise TrainerError(f"This launch has ended, and writes no more to {self._guarded}.")
        _confirm(self.own)

    def _try_to_take(self) -> bool:
        earlier = sorted(self._folder.files())
        number = _number(earlier[-1]) + 1 if earlier else 0
        # The last may only be another newcomer's attempt, with the live holder before it.
        for name in earlier:
            self._wait_for_expiry(self._folder / name)
        if earlier and sorted(self._folder.files()) != earlier:
            return False
        self.own = self._folder / f"{number:08d}-{secrets.token_hex(6)}"
        self._write(retries=True)
        # Of two that start together, at least the later one sees the other.
        if set(self._folder.files()) - {*earlier, self.own.name}:
            self.own.unlink()
            return False
        for name in earlier:
            (self._folder / name).unlink()
        return True

    def _wait_for_expiry(self, lease: StorePath) -> None:
        holder = _read(lease)
        if holder is None or _has_ended_here(holder):
            return
        notice(
            f"a run on {holder.get('host')} holds {self._guarded}. Waiting up to "
            f"{SECONDS_TO_EXPIRE:g} s to see whether it is alive."
        )
        # The looks are counted and not timed, as no holder could renew during an outage.
        for _ in range(30):
            time.sleep(SECONDS_TO_EXPIRE / 30)
            now = _read(lease)
            if now is None:
                return
            if now != holder:
                raise TrainerError(
                    f"Another run is using {self._guarded} now: process {now.get('process')} on "
                    f"{now.get('host')}. End it, or choose another --output_dir."
                )

    def _keep_renewing(self) -> None:
        while not self._is_over.wait(SECONDS_TO_RENEW):
            with suppress(StoreError):  # the next save reports an outage
                if not _is_held(self.own, retries=False):
                    return
                self._write(retries=False)

    def _write(self, retries: bool) -> None:
        holder = {"host": socket.gethostname(), "process": os.getpid(), "machine": _machine()}
        content = json.dumps({**holder, "renewal": next(self._renewals)})
        self.own.write_bytes(content.encode(), retries)


class Fence:
    """Stops a rank's writes once another launch has taken the lease. Every rank has one."""

    def __init__(self) -> None:
        self._lease: StorePath | None = None
        self._confirmed_at = 0.0

    @contextmanager
    def requiring(self, lease: StorePath) -> Iterator[None]:
        """In here, `check` passes only while `lease`, which is a `Lease.own`, is held."""
        self._lease = lease
        try:
            yield
        finally:
            self._lease = None

    def check(self) -> None:
        # By the wall clock, as a monotonic one stops while the machine is suspended.
        is_recent = abs(time.time() - self._confirmed_at) <= 1
        lease = self._lease
        if lease and not is_recent:
            _confirm(lease)
            self._confirmed_at = time.time()


def _confirm(lease: StorePath) -> None:
    if not _is_held(lease, retries=True):
        raise TrainerError(
            f"This launch lost touch with {lease.parent.parent} for too long, and another has "
            "taken the run over. This one writes nothing more there."
        )


def _is_held(lease: StorePath, retries: bool) -> bool:
    names = lease.parent.files(retries)
    return lease.name in names and max(map(_number, names)) == _number(lease.name)


def _number(name: str) -> int:
    return int(name.partition("-")[0])


def _read(lease: StorePath) -> dict[str, Any] | None:
    """None for one that has been given up."""
    try:
        return json.loads(lease.read_bytes())
    except FileNotFoundError:
        return None
    except json.JSONDecodeError:  # half written, where writing is not atomic
        return {}


def _machine() -> str | None:
    """Equal for two processes only if each could see the other's id."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return None


def _has_ended_here(holder: dict[str, Any]) -> bool:
    """Whether the holder ran on this machine and has ended, so that a restart need not wait."""
    is_local = holder.get("machine") and holder["machine"] == _machine()
    return bool(is_local) and not Path(f"/proc/{holder['process']}").exists()
