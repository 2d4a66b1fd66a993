"""Ctrl-C, SIGTERM and a closed terminal ask a run to stop. It does so as soon as it can save a whole step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nanorl.support.console import TrainingStopped

_received: list[int] = []  # a signal goes to the whole process, so there is one list


@contextmanager
def deferred() -> Iterator[None]:
    """In this block a signal is only noted, and `stop_if_asked` acts on it. A second Ctrl-C stops at once."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # no other thread may handle signals
        numbers = []
    previous = {number: signal.signal(number, _note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _received.clear()


def stop_if_asked() -> None:
    if _received:
        raise TrainingStopped(f"stopped by {signal.Signals(_received[0]).name}.", status=128 + _received[0])


def _note(number: int, frame: object) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt
    _received.append(number)
    if number == signal.SIGINT:
        with suppress(OSError):  # the same Ctrl-C may have ended a `tee` that we write to
            os.write(2, b"\nsaving, then stopping. Ctrl-C again stops without saving.\n")
