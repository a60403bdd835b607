"""Turn a signal into a request to stop, so that the step can finish and be saved."""

import os
import signal
import threading
from contextlib import ExitStack
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopSignal:
    """While entered, `received` is the number of the first signal, or 0."""

    def __init__(self) -> None:
        self.received = 0
        self._undo = ExitStack()

    def __enter__(self) -> "StopSignal":
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            self._undo.callback(os.close, writer)
            self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            for number in STOP_SIGNALS:
                self._undo.callback(signal.signal, number, signal.signal(number, self._note))
            threading.Thread(target=_quit_on_second_ctrl_c, args=(reader,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number


def _quit_on_second_ctrl_c(reader: int) -> None:
    """In a thread, because Python runs no handler while the main thread waits in a collective."""
    # torchrun passes a second Ctrl-C on as SIGTERM.
    again = STOP_SIGNALS[:2] if "TORCHELASTIC_RUN_ID" in os.environ else (signal.SIGINT,)
    was_pressed = False
    while arrived := os.read(reader, 1):
        if was_pressed and arrived[0] in again:
            os._exit(128 + signal.SIGINT)
        if arrived[0] == signal.SIGINT:
            was_pressed = True
            if os.environ.get("RANK", "0") == "0":
                os.write(
                    2, b"\nFinishing the step and saving. Press Ctrl-C again to quit at once.\n"
                )
    os.close(reader)
