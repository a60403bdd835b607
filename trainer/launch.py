"""torchrun, with time to save on a signal and without its traceback over a rank's own message.

Run as a file, with torchrun's arguments.
"""

import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)


def main(arguments: list[str]) -> int:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import get_args_parser, run

    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    patience = os.environ.get("SHUTDOWN_TIMEOUT", "1800")
    parser = get_args_parser()
    parser.allow_abbrev = False  # or it would take a script's --log_every for one of its own
    # Under nohup a hang-up stays ignored, and the ranks inherit that.
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    signals = [number for number in SIGNALS if not (number == signal.SIGHUP and is_under_nohup)]
    os.environ["SAMESTEP_LAUNCHER_PID"] = str(os.getpid())
    if sys.platform == "linux":
        # Node 0's launcher hosts the job's store, to which every rank has two sockets.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        if sys.platform == "linux":
            _forwarding_signals(lambda: run(parser.parse_args(arguments)), signals, float(patience))
        elif "--shutdown-timeout" in parser.format_help():
            names = ",".join(number.name for number in signals)
            options = [f"--shutdown-timeout={patience}", f"--signals-to-handle={names}"]
            run(parser.parse_args([*options, *arguments]))
        else:
            run(parser.parse_args(arguments))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:
            return failure.exitcode
        print(
            f"Error: rank {rank} was ended by {failure.signal_name()}. SIGKILL often means that "
            "memory ran out: try a smaller --micro_batch_size or --activation_checkpointing.",
            file=sys.stderr,
        )
        return 128 - failure.exitcode
    return 0


def _forwarding_signals(
    torchrun: Callable[[], None], signals: list[signal.Signals], patience: float
) -> None:
    """Give the ranks `patience` seconds to save after a signal, and no more time after a failure.

    torchrun has one limit for both, which is fixed at 30 s before torch 2.13. Outside the main
    thread it leaves signals alone, so they can be passed on from here.
    """
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        # As torchrun does, which passes a second signal on as SIGTERM.
        _signal_ranks(signal.SIGTERM if received else number)
        received.append(number)

    for number in signals:
        signal.signal(number, forward)
    running = ThreadPoolExecutor(1).submit(torchrun)
    while not received:
        if wait([running], timeout=0.05).done and not received:
            return running.result()
    ranks, deadline = _ranks(), time.monotonic() + patience
    while ranks & _ranks() and time.monotonic() < deadline:
        time.sleep(0.01)
    _signal_ranks(signal.SIGKILL)  # those that are out of time, or have just been restarted
    os._exit(128 + received[0])


def _ranks() -> set[int]:
    """The ids of this process's children that are still running."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has just ended
            state, parent = path.read_bytes().rpartition(b")")[2].split()[:2]
            if int(parent) == os.getpid() and state != b"Z":
                found.add(int(path.parent.name))
    return found


def _signal_ranks(number: int) -> None:
    for process in _ranks():
        with suppress(ProcessLookupError):
            os.killpg(process, number)


if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules must not hide others of the same name
    sys.exit(main(sys.argv[1:]))
