"""Importing a user's own Python file: a reward function, a tool or an algorithm."""

import asyncio
import functools
import importlib.util
import inspect
import os
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from nanorl.support.console import TrainingStopped, UserError, brief, one_line

_LIBRARY = str(Path(__file__).parents[1]) + os.sep
_loop_lock = threading.Lock()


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


def import_function(source: str, name: str) -> Callable[..., Any]:
    """From file.py, or from a module that is installed or lies in the current folder."""
    if source.endswith(".py"):
        module = import_file(Path(source))
    else:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            module = importlib.import_module(source)
        except Exception as error:
            raise UserError(f"cannot import {source}: {describe(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{source} has no function {name!r}.")
    return function


def awaited(result: Any) -> Any:
    """What an async function gives, or each of a list of calls, which run together. Anything else is passed on."""

    async def wait() -> Any:
        return await (asyncio.gather(*result) if isinstance(result, list) else result)

    if not inspect.isawaitable(result[0] if isinstance(result, list) and result else result):
        return result
    with _loop_lock:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(wait(), loop).result()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a client stays tied to its loop. In a thread, since a notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def describe(error: Exception) -> str:
    """An exception from a user's code in one line, with the place in that code."""
    not_theirs = (
        _LIBRARY,
        *(str(Path(m.__file__ or "").parent) for m in (asyncio, futures, importlib)),
        "<",
    )
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(not_theirs)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" ({Path(own[-1].filename).name} line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {one_line(str(error), 200)}{place}"


def name_of(function: Any) -> str:
    """What the metrics and messages call a function. It may be a lambda, a partial or an object."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def source_files(functions: Iterable[Any]) -> list[str]:
    """The files, or notebook cells, in which the user wrote these functions."""
    files = []
    for function in functions:
        while isinstance(function, functools.partial):
            function = function.func
        if not inspect.isroutine(function):  # an object with a __call__
            function = type(function).__call__
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code and not code.co_filename.startswith(_LIBRARY):
            files.append(code.co_filename)
    return list(dict.fromkeys(files))


@contextmanager
def blamed_on(files: Collection[str]) -> Iterator[None]:
    """An exception that passes through one of these files becomes a short message, with the line in it."""
    try:
        yield
    except (UserError, TrainingStopped):
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
        if not frames:
            raise
        raise UserError(
            f"{frames[-1].filename} line {frames[-1].lineno} raised {brief(error, 200)}. "
            "Fix it, and start again or --resume."
        ) from error
