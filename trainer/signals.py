"""Turn a signal into a request to stop, so that the step can finish and be saved."""

import os
import signal
import threading
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopSignal:
    """While entered, `received` is the number of the first signal, or 0."""

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignal":
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # torchrun passes a second Ctrl-C on as SIGTERM.
        again = number == signal.SIGINT or "TORCHELASTIC_RUN_ID" in os.environ
        if self.received == signal.SIGINT and again:
            os._exit(128 + signal.SIGINT)
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nFinishing the step and saving. Press Ctrl-C again to quit at once.\n")
        self.received = self.received or number
