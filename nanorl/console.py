"""What the user is told. With several ranks, only the first one speaks."""

import os
import sys
from contextlib import suppress
from typing import TextIO

from tqdm import tqdm


class UserError(Exception):
    """A mistake that the user can fix. The command prints the message alone, and exits with status 2."""


class TrainingStopped(Exception):
    """The run cannot go on, for a reason that the message gives. The command exits with `status`."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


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
            tqdm.write(text, file=stream)
            stream.flush()


def warn(text: str) -> None:
    note(f"warning: {text}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def printable(text: str) -> str:
    """A model can write terminal escape codes. Show them instead of obeying them."""
    controls = [*range(0x20), *range(0x7F, 0xA0)]
    return text.translate({code: f"\\x{code:02x}" for code in controls if chr(code) not in "\n\t"})
