"""What ranks tell each other through the job's key-value store, which needs no collective."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..torch_internals import default_store

SECONDS_TO_FOLLOW_A_FAILURE = 5.0
"""Time for a rank that is not hung to fail by itself, and to say why."""


def join_attempt(
    store: dist.Store, rank: int, size: int, is_restart: bool, timeout: float
) -> tuple[dist.Store, bool]:
    """A part of the store that no earlier ranks have used, and whether the job was restarted.

    torchrun keeps its store over a restart, with the dead ranks' addresses still in it. Each node
    counts only its own restarts, so rank 0 names the attempt, to each rank that draws a ticket.
    """
    ticket = store.add("samestep/tickets", 1)
    name = str(ticket) if rank == 0 else store.get(f"samestep/answer/{ticket}").decode()
    attempt = dist.PrefixStore(f"samestep/attempt/{name}", store)
    attempt.set(f"joined/{rank}", str(is_restart))
    if rank == 0:
        joined = [f"joined/{other}" for other in range(size)]
        answered, deadline = 0, time.monotonic() + timeout
        while not attempt.check(joined):
            if time.monotonic() > deadline:
                raise dist.DistStoreError("Not all ranks have started.")
            drawn = store.add("samestep/tickets", 0)
            for number in range(answered + 1, drawn + 1):
                store.set(f"samestep/answer/{number}", name)
            answered = drawn
            time.sleep(0.001)
        # When a node joins an elastic job, all start again and none counts a restart.
        is_resized = int(store.compare_set("samestep/first_size", "", str(size))) != size
        attempt.set("is_restart", str(is_resized or b"True" in attempt.multi_get(joined)))
    return attempt, attempt.get("is_restart") == b"True"


def announce_failure(store: dist.Store) -> None:
    with suppress(dist.DistError):  # the store's node may be the one that is gone
        store.set("failed", "")


def exit_when_another_rank_fails(store: Any) -> None:
    """A hung rank reaches no collective that could fail, and other nodes' launchers spare it."""

    def watch() -> None:
        with suppress(dist.DistError):
            # A connection of its own, as a wait blocks every other use of it.
            store.clone().wait(["failed"], timedelta(days=365))
            time.sleep(SECONDS_TO_FOLLOW_A_FAILURE)
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def reporting_late_ranks(channel: str, rank: int, size: int, seconds: float) -> Iterator[None]:
    """Around a wait without a limit: after `seconds`, and at each doubling, say who is missing."""
    is_over = threading.Event()

    def watch() -> None:
        if is_over.wait(seconds / 10):
            return
        store = dist.PrefixStore(f"waiting/{channel}", default_store())
        with suppress(dist.DistError):
            store.set(str(rank), "")
            waited, due = seconds / 10, seconds
            while not is_over.wait(due - waited):
                late = [other for other in range(size) if not store.check([str(other)])]
                if late and set(range(rank)) <= set(late):  # the first that waits speaks for all
                    print(_late_message(late, due), file=sys.stderr, flush=True)
                waited, due = due, 2 * due
            store.delete_key(str(rank))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()


def _late_message(late: list[int], seconds: float) -> str:
    return (
        f"Warning: the other ranks have waited {seconds:g} s for rank {', '.join(map(str, late))}, "
        "which is slow or has stalled in prepare_data, build_dataset, build_model or a file "
        "operation. They wait on, as a download can outlast --timeout. If it has stalled, end the "
        "job: `py-spy dump` on its process shows where."
    )
