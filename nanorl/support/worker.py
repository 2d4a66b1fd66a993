"""A thread that runs the user's code for one episode, so that we can stop waiting for it."""

import inspect
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple

from nanorl.support import signals
from nanorl.support.guest import Failed
from nanorl.support.user_code import awaited


class Pending(NamedTuple):
    result: "futures.Future[Any]"
    began: float


class Worker:
    """All its calls run in the same thread, as a database connection or a browser needs."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None] = queue.SimpleQueue()
        self._latest: Pending | None = None
        self._ended = False
        threading.Thread(target=self._serve, daemon=True).start()  # a daemon, since it may never return

    def _serve(self) -> None:
        for work, result in iter(self._calls.get, None):
            try:
                value = work()
                result.set_result(awaited(value) if inspect.isawaitable(value) else value)
            except BaseException as error:  # sys.exit too
                result.set_exception(Failed(error))

    def start(self, work: Callable[[], Any]) -> Pending:
        call = self._latest = Pending(futures.Future(), time.monotonic())
        self._calls.put((work, call.result))
        return call

    def wait(self, call: Pending, name: str, seconds: float) -> Any:
        """Its result. Raises Failed if it raised, and TimeoutError if it hangs. A stop's message calls it `name`."""
        while not call.result.done():
            waited = time.monotonic() - call.began
            if waited > seconds or self._ended:
                raise TimeoutError
            if waited > signals.GRACE:
                signals.stop_if_asked(inside=name)
            with suppress(TimeoutError):
                return call.result.result(timeout=0.1)
        return call.result.result()

    def is_stuck(self) -> bool:
        """Whether its last call has still not returned. A recent one gets a moment to finish."""
        if self._latest is None:
            return False
        grace_left = max(0.0, self._latest.began + signals.GRACE - time.monotonic())
        return not futures.wait([self._latest.result], grace_left).done

    def end(self) -> None:
        self._ended = True
        self._calls.put(None)
