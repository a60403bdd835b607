"""Load batches through torch's DataLoader, for its worker processes and its pinned memory."""

import signal
import threading
from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ..distributed.signals import STOP_SIGNALS, end_with_parent
from ..torch_internals import release_workers, shut_down_workers

SECONDS_FOR_WORKERS_TO_END = 5.0


def load_ahead(
    fetcher: Dataset, requests: Iterable[Any], workers: int, pin_memory: bool
) -> Generator[Any, None, None]:
    """`fetcher[request]` for each request, in order."""
    loader = DataLoader(
        fetcher,
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # Without one, the loader draws from the global generator.
    )
    # Workers inherit the mask, so they outlive a signal to the whole group and feed the last step.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        iterator = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield from iterator
    finally:
        # A traceback would keep the iterator, and so its workers, alive.
        if workers:
            _end_workers(iterator)


def _unchanged(loaded: Any) -> Any:
    return loaded


def _start_worker(_: int) -> None:
    # torch looks for a dead parent only between batches, so a stalled worker would stay.
    end_with_parent()


def _end_workers(iterator: Any) -> None:
    """torch would end a stalled worker with SIGTERM, which ours block, and wait for it at exit."""
    processes = release_workers(iterator)

    def kill() -> None:
        for process in processes:
            process.kill()

    deadline = threading.Timer(SECONDS_FOR_WORKERS_TO_END, kill)
    deadline.start()
    try:
        shut_down_workers(iterator)
    finally:
        deadline.cancel()
        kill()
