"""A thread that runs the user's code for one episode, so that we can stop waiting for it."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

from nanorl.support import signals
from nanorl.support.guest import Failed

_GRACE = 2.0  # seconds. A call that is younger than this is not taken to hang.


class Worker:
    """All its calls run in the same thread, as a database connection or a browser needs."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None] = queue.SimpleQueue()
        self._latest: futures.Future[Any] | None = None
        self._began = 0.0
        self._ended = False
        threading.Thread(target=self._serve, daemon=True).start()  # a daemon, since it may never return

    def _serve(self) -> None:
        for work, result in iter(self._calls.get, None):
            try:
                result.set_result(work())
            except BaseException as error:  # sys.exit too
                result.set_exception(Failed(error))

    def call(self, name: str, work: Callable[[], Any], seconds: float) -> Any:
        """`work()`. Raises Failed if it does, and TimeoutError if it hangs. A message about a stop calls it `name`."""
        result: futures.Future[Any] = futures.Future()
        self._latest, self._began = result, time.monotonic()
        self._calls.put((work, result))
        while True:
            try:
                return result.result(timeout=min(seconds, 0.1))
            except TimeoutError:
                waited = time.monotonic() - self._began
                if waited > seconds or self._ended:
                    raise
                if waited > _GRACE:
                    signals.stop_if_asked(inside=name)

    def is_stuck(self) -> bool:
        """Whether its last call has still not returned. A recent one gets a moment to finish."""
        grace_left = max(0.0, self._began + _GRACE - time.monotonic())
        return self._latest is not None and not futures.wait([self._latest], grace_left).done

    def end(self) -> None:
        self._ended = True
        self._calls.put(None)
