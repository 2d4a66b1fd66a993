"""Ctrl-C, SIGTERM and a closed terminal ask a run to stop. It does so as soon as it can save a whole step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from nanorl.console import TrainingStopped


@contextmanager
def deferred() -> Iterator[Callable[..., None]]:
    """Gives a function that raises TrainingStopped once a signal has come. A second Ctrl-C stops at once."""
    received: list[int] = []

    def remember(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if number == signal.SIGINT:
            with suppress(OSError):  # the same Ctrl-C may have ended a `tee` that we write to
                os.write(2, b"\nsaving, then stopping. Ctrl-C again stops without saving.\n")

    def check(*_: object) -> None:
        if received:
            raise TrainingStopped(f"stopped by {signal.Signals(received[0]).name}.", status=128 + received[0])

    in_main_thread = threading.current_thread() is threading.main_thread()  # no other may handle signals
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, remember) for number in numbers if in_main_thread}
    try:
        yield check
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
