"""Turn a signal into a request to stop, so that the step can finish and be saved."""

import ctypes
import os
import select
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class Signalled(BaseException):
    """Ends an evaluation on every rank. A user's `except Exception` must not swallow it."""


class StopSignal:
    """While entered, `received` is the number of the first signal, or 0."""

    def __init__(self) -> None:
        self.received = 0
        self.may_end_evaluation = False
        """Whether an evaluation that is running may be given up for it."""
        self._undo = ExitStack()

    @property
    def exit_code(self) -> int:
        """A rank that has only heard of another's signal reports SIGTERM."""
        return 128 + (self.received or signal.SIGTERM)

    def __enter__(self) -> "StopSignal":
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            self._undo.callback(os.close, writer)
            callers_fd = signal.set_wakeup_fd(writer)
            self._undo.callback(signal.set_wakeup_fd, callers_fd)
            for number in STOP_SIGNALS:
                before = signal.getsignal(number)
                is_under_nohup = number == signal.SIGHUP and before == signal.SIG_IGN
                if not is_under_nohup:
                    signal.signal(number, self._note)
                    # None stands for a handler that C code set, which Python cannot put back.
                    self._undo.callback(signal.signal, number, before or signal.SIG_DFL)
            threading.Thread(target=_watch, args=(reader, callers_fd), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        if number == signal.SIGHUP:
            _discard_output_if_closed()


def end_with_parent() -> None:
    """Have the kernel kill this process when the one that started it is gone."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def end_with_launcher() -> None:
    """A rank that outlived a killed torchrun would keep the run's folder locked."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or sys.platform != "linux":
        return
    end_with_parent()
    launcher = os.environ.get("SAMESTEP_LAUNCHER_PID")
    if launcher and int(launcher) != os.getppid() and not os.path.exists(f"/proc/{launcher}/exe"):
        os._exit(1)  # it was killed while this rank was still importing


def _discard_output_if_closed() -> None:
    """A message to a terminal that has hung up would raise an error ahead of the save."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLHUP | select.POLLERR)
    with open(os.devnull, "w") as nowhere:
        for descriptor, events in outputs.poll(0):
            if events & (select.POLLHUP | select.POLLERR):
                os.dup2(nowhere.fileno(), descriptor)


def _watch(reader: int, callers_fd: int) -> None:
    """Quit on a second Ctrl-C. In a thread, as Python runs no handler during a collective."""
    # torchrun passes a second Ctrl-C on as SIGTERM.
    again = STOP_SIGNALS[:2] if "TORCHELASTIC_RUN_ID" in os.environ else (signal.SIGINT,)
    was_pressed = False
    while arrived := os.read(reader, 1):
        if callers_fd >= 0 and arrived[0] not in STOP_SIGNALS:
            with suppress(OSError):
                os.write(callers_fd, arrived)  # asyncio learns of its signals in this way
        if was_pressed and arrived[0] in again:
            os._exit(128 + signal.SIGINT)
        if arrived[0] == signal.SIGINT:
            was_pressed = True
            if os.environ.get("RANK", "0") == "0":
                os.write(
                    2, b"\nFinishing the step and saving. Press Ctrl-C again to quit at once.\n"
                )
    os.close(reader)
