"""What the user is told. With several ranks, only the first one speaks."""

import os
import reprlib
import sys
from contextlib import suppress
from typing import Any, TextIO

from tqdm import tqdm

_LONGEST_LINE = 600  # characters. Only a value that a message quotes can make a line longer.
_MOST_LINES = 12
_ESCAPES = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"}


class _Explained(Exception):
    """An error whose message is all that the user needs."""

    def __str__(self) -> str:
        return printable(_bounded(super().__str__()))

    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of the traceback."""
        return [f"{type(self).__name__}: {self}"]


class UserError(_Explained):
    """A mistake that the user can fix. The command prints the message alone, and exits with status 2."""


class TrainingStopped(_Explained):
    """The run cannot go on, for a reason that the message gives. The command exits with `status`."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def brief(value: Any, width: int = 80) -> str:
    """A value as a message should quote it: on one line, however large it is."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = width
    return one_line(short.repr(value), width)


def one_line(text: str, width: int) -> str:
    """A long text loses its middle."""
    text = " ".join(text.splitlines())
    kept = (width - 5) // 2
    return text if len(text) <= width else f"{text[:kept]} ... {text[-kept:]}"


def _bounded(message: str) -> str:
    """A message may quote text that is not ours, such as a path or an exception. Its cause and remedy must show."""
    lines = message.split("\n")
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES // 2], "...", *lines[-_MOST_LINES // 2 :]]
    return "\n".join(line if len(line) <= _LONGEST_LINE else one_line(line, _LONGEST_LINE // 2) for line in lines)


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


def speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    _write(text, sys.stdout)


def note(text: str) -> None:
    """On standard error, so that it never lands in the middle of --json output."""
    _write(text, sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    if speaks():
        with suppress(OSError):  # a run must still be able to save when its terminal or pipe has gone
            tqdm.write(printable(text), file=stream)
            stream.flush()


def warn(text: str) -> None:
    note(f"warning: {_bounded(text)}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def printable(text: str) -> str:
    """A model or a file can hold terminal escape codes. Show them instead of obeying them."""
    return text.translate(_ESCAPES)
