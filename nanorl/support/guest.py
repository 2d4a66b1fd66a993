"""Calling the user's code: a reward, a part of an algorithm, or a file as it is imported.

It runs in our process, where it can raise, exit, hang or change the process's settings. None of that may cost the run.
"""

import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO, TypeVar

import torch

from nanorl.support import signals

T = TypeVar("T")


class Failed(Exception):
    """The user's code raised `error`, which may also be a SystemExit. The caller makes a message of it."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


def call(name: str, work: Callable[[], T]) -> T:
    """`work()`, after which the process's settings are as they were. A message about a hang calls it `name`."""
    with settings_kept():
        return signals.interruptible(name, functools.partial(_catching, work))


@contextmanager
def settings_kept() -> Iterator[None]:
    before = process_settings()
    try:
        yield
    finally:
        apply(before)


def _catching(work: Callable[[], T]) -> T:
    process = os.getpid()
    try:
        return work()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if os.getpid() != process:  # a forked child that is ending. It must not go on to save the run.
            os._exit(0 if isinstance(error, SystemExit) and not error.code else 1)
        raise Failed(error) from error


def _folder() -> str | None:
    try:
        return os.getcwd()  # noqa: PTH109
    except OSError:  # it has been deleted
        return None


def _set_folder(folder: str | None) -> None:
    if folder:
        with suppress(OSError):
            os.chdir(folder)


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)  # naming the CPU would slow every operation


def _autocast(device: str) -> tuple[Callable[[], bool], Callable[[bool], None]]:
    return functools.partial(torch.is_autocast_enabled, device), functools.partial(torch.set_autocast_enabled, device)


def _stream(name: str) -> tuple[Callable[[], TextIO], Callable[[TextIO], None]]:
    def put_back(stream: TextIO) -> None:
        with suppress(ValueError, AttributeError):  # the new stream has taken over its buffer, so it is of no use
            if not stream.closed:
                setattr(sys, name, stream)

    return functools.partial(getattr, sys, name), put_back


def _alarm_is_set() -> bool:
    return hasattr(signal, "getitimer") and signal.getitimer(signal.ITIMER_REAL)[0] > 0


def _keep_alarm(keep: bool) -> None:
    """A timeout that was left running would go off in our code."""
    if not keep:
        signal.alarm(0)


# A setting of the whole process -> (how to read it, how to set it)
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "folder": (_folder, _set_folder),
    "output": _stream("stdout"),
    "error output": _stream("stderr"),
    "alarm": (_alarm_is_set, _keep_alarm),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "default device": (torch.get_default_device, _set_default_device),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "deterministic": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "autocast on cpu": _autocast("cpu"),
    "autocast on cuda": _autocast("cuda"),
}


def process_settings() -> dict[str, Any]:
    return {name: read() for name, (read, _) in _SETTINGS.items()}


def apply(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        read, write = _SETTINGS[name]
        if read() != value:
            write(value)
