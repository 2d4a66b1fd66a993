"""Importing a user's own Python file: a reward function or an algorithm."""

import functools
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from nanorl.console import TrainingStopped, UserError


def import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"there is no file {path}. Check the path.")
    return _import(path.resolve(), path.read_bytes())


@functools.cache  # once for each version of a file, since it may load a model or open a connection
def _import(path: Path, source: bytes) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{zlib.crc32(bytes(path)):x}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import the files beside it
    try:
        exec(compile(source, path, "exec"), module.__dict__)
    except Exception as error:
        raise UserError(f"cannot import {path}: {describe(error)}") from error
    return module


def describe(error: Exception) -> str:
    """An exception from a user's code in one line, with the place in that code."""
    frames = traceback.extract_tb(error.__traceback__)[1:]  # the first frame is our own call
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" ({Path(own[-1].filename).name} line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


@contextmanager
def blamed_on(path: str) -> Iterator[None]:
    """An exception that passes through this file becomes a short message, with the line in it."""
    try:
        yield
    except (UserError, TrainingStopped):
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        if not lines:
            raise
        raise UserError(f"{path} line {lines[-1]} raised {error!r}. Fix it, and start again or --resume.") from error
