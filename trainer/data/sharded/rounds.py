"""Readers at work, in this process or in workers. In each round, each gives a few records."""

import itertools
import multiprocessing
import multiprocessing.util
import os
import queue
import signal
import threading
import traceback
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from ...distributed.signals import STOP_SIGNALS, end_with_parent
from ...errors import ShardError
from .readers import Plan, Position, Reader, Turn
from .records import Record, in_shared_memory

_ROUNDS_AHEAD = 2


class Portion(NamedTuple):
    records: list[tuple[Turn, Record]]
    """Fewer than a round asks for, if the reader has ended."""
    ends: list[int]
    """Of the shards that it has finished since its last portion."""


Round = dict[int, Portion]
"""By reader."""


def read_rounds(plan: Plan, positions: dict[int, Position], size: int) -> Iterator[Round]:
    """Without end: a reader that has ended gives empty portions."""
    readers = {number: Reader(plan, number, each) for number, each in positions.items()}
    records = {number: iter(reader) for number, reader in readers.items()}
    while True:
        portions = {}
        for number, reader in readers.items():
            known = len(reader.ends)
            portions[number] = Portion(
                list(itertools.islice(records[number], size)), reader.ends[known:]
            )
        yield portions


class Worker(Iterator[Round]):
    """`read_rounds` in a process of its own.

    It is no DataLoader's, in which `datasets` and others would split each shard by worker again.
    """

    def __init__(self, plan: Plan, positions: dict[int, Position], size: int) -> None:
        # Shared memory is handed over through a socket there. A killed worker would leave its own.
        multiprocessing.util.get_temp_dir()
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.Process(
            target=_work, args=(theirs, plan, positions, size), daemon=True
        )
        # It inherits the mask, so it outlives a signal to the whole group and feeds the last step.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        self._close = weakref.finalize(self, _end, self._process, os.getpid())

    def __next__(self) -> Round:
        try:
            received = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            raise ShardError(
                f"A process that read shards has ended with code {self._process.exitcode}. If it "
                "ran out of memory, lower `shuffle` or --num_workers."
            ) from None
        if isinstance(received, str):
            raise ShardError(received)
        return received

    def close(self) -> None:
        self._close()


def _in_shared_memory(portions: Round) -> Round:
    records = [record for portion in portions.values() for _, record in portion.records]
    shared = iter(in_shared_memory(records))
    return {
        number: Portion([(turn, next(shared)) for turn, _ in portion.records], portion.ends)
        for number, portion in portions.items()
    }


def _end(process: multiprocessing.Process, parent: int) -> None:
    if os.getpid() == parent:  # A loader worker that was forked later has a copy of the object.
        process.kill()
        process.join()


def _work(pipe: Connection, plan: Plan, positions: dict[int, Position], size: int) -> None:
    end_with_parent()
    torch.set_num_threads(1)
    ready: queue.Queue[Round | str] = queue.Queue(_ROUNDS_AHEAD)

    def send() -> None:
        try:
            while True:
                pipe.send(ready.get())
        except Exception:
            traceback.print_exc()
            os._exit(1)  # Otherwise the parent would wait for ever.

    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    try:
        for portions in read_rounds(plan, positions, size):
            ready.put(_in_shared_memory(portions))
    except ShardError as error:
        ready.put(str(error))
    sender.join()  # The parent ends this process.
