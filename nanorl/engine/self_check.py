"""A fast path that needs more than plain PyTorch first checks itself against it, and falls back with one warning."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nanorl.support.console import warn

SMALL_WIDTH = 256  # in a model narrower than this, launching the work costs more than doing it
failed: set[str] = set()


@contextmanager
def falling_back(name: str) -> Iterator[None]:
    """An error in the block becomes a warning, and the code after the block runs."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing package or compiler, old hardware or a wrong result: all have one remedy
        reason = str(error).strip().partition("\n")[0]
        warn(f"{name} are not usable here ({type(error).__name__}: {reason}). Using plain PyTorch.")
        failed.add(name)
