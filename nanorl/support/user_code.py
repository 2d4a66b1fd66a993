"""Importing a user's own Python file: a reward function, a tool, an environment or an algorithm."""

import ast
import asyncio
import atexit
import functools
import importlib.util
import inspect
import os
import shutil
import sys
import tempfile
import threading
import traceback
import zlib
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from nanorl.support import guest
from nanorl.support.console import UserError, one_line, warn

_LIBRARY = str(Path(__file__).parents[1]) + os.sep
_loop_lock = threading.Lock()
_first_imports: dict[ModuleType, "_Imported"] = {}


class _Imported(NamedTuple):
    module: ModuleType
    changes: dict[str, Any]  # the settings of the process that it changed, such as the folder. We changed them back.


def import_file(path: Path) -> ModuleType:
    return _from_file(path).module


def import_function(source: str, name: str) -> Callable[..., Any]:
    """From file.py, or from a module that is installed or lies in the current folder."""
    imported = _from_source(source)
    function = getattr(imported.module, name, None)
    if not callable(function):
        raise UserError(f"{source} has no function {name!r}, and no such class.")
    if not imported.changes or inspect.isclass(function):
        return function

    @functools.wraps(function)
    def as_imported(*arguments: Any, **keywords: Any) -> Any:
        guest.apply(imported.changes)  # it may rely on them, as when it opens a file by a relative path
        return function(*arguments, **keywords)

    return as_imported


def file_behind(source: str) -> str:
    """The file of file.py or of a module. It is empty for a module that has none."""
    return getattr(_from_source(source).module, "__file__", None) or ""


def _from_source(source: str) -> _Imported:
    if source.endswith(".py"):
        return _from_file(Path(source))
    _add_to_path(Path.cwd())
    imported = _import(source, functools.partial(importlib.import_module, source))
    return _first_imports.setdefault(imported.module, imported)  # only then did it run, and so change anything


def _from_file(path: Path) -> _Imported:
    if not path.is_file():
        raise UserError(f"there is no file {path}. Check the path.")
    return _from_content(path.resolve(), path.read_bytes())


@functools.cache  # once for each version of a file, since it may load a model or open a connection
def _from_content(path: Path, content: bytes) -> _Imported:
    return _import(str(path), functools.partial(_execute, path, content))


def _import(source: str, load: Callable[[], ModuleType]) -> _Imported:
    settings_before = guest.process_settings()
    try:
        module, settings = guest.call(source, lambda: (load(), guest.process_settings()))
    except guest.Failed as failure:
        place = place_of(failure.error) or "it"
        raise UserError(f"cannot import {source}: {place} raised {text_of(failure.error)}") from failure.error
    changes = {name: value for name, value in settings.items() if value != settings_before[name]}
    return _Imported(module, changes)


def _execute(path: Path, content: bytes) -> ModuleType:
    """Import the file as a module of a package of its own, where its name cannot clash with any other."""
    tree = ast.parse(content, path)
    dots = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    root = _outside_packages(path.parents[dots - 1]) if dots else path.parent  # all that relative imports can reach
    for folder in (path.parent, root, _outside_packages(path.parent)):  # for `import helper` and `import its_package`
        _add_to_path(folder)
    package = ".".join([_package_for(root), *path.parent.relative_to(root).parts])
    name = f"{package}.{path.stem.replace('.', '_')}"
    sys.modules.pop(name, None)  # an older version of the file
    importlib.import_module(package)
    if name not in sys.modules:  # unless the package's __init__.py has just imported it
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        exec(compile(tree, path, "exec"), module.__dict__)  # from `content`: cached bytecode may miss a quick edit
    _warn_of_hidden_helpers(path, tree)
    return sys.modules[name]


def _warn_of_hidden_helpers(path: Path, tree: ast.Module) -> None:
    """Python has one module of each name, so two folders cannot each have their own `import utils`."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.append(str(node.module))
    for name in dict.fromkeys(names):
        beside, found = path.with_name(f"{name}.py"), getattr(sys.modules.get(name), "__file__", None)
        if found and beside.is_file() and beside != path and beside.resolve() != Path(found).resolve():
            warn(f"{path} imports {found}, and not the {beside.name} beside it. For that, write: from . import {name}")


def _outside_packages(folder: Path) -> Path:
    """The nearest folder, from this one up, that is not a package."""
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder


def _package_for(folder: Path) -> str:
    """The name of a package that holds the folder's files.

    It is a real file on sys.path, since a spawned process must import the user's functions again, by their names.
    """
    name = f"user_{zlib.crc32(bytes(folder)):08x}"
    (_packages() / f"{name}.py").write_text(f"__path__ = [{ascii(str(folder))}]\n", encoding="ascii")
    _add_to_path(_packages())
    importlib.invalidate_caches()
    return name


@functools.cache
def _packages() -> Path:
    folder = tempfile.mkdtemp(prefix="nanorl-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's random.py hides no standard module


def awaited(result: Any) -> Any:
    """What an async function gives, or each of a list of calls, which run together. Anything else is passed on."""

    async def wait() -> Any:
        return await (asyncio.gather(*result) if isinstance(result, list) else result)

    if not inspect.isawaitable(result[0] if isinstance(result, list) and result else result):
        return result
    with _loop_lock:
        loop = _event_loop()
    future = asyncio.run_coroutine_threadsafe(wait(), loop)
    try:
        return future.result()
    finally:
        future.cancel()  # if we were interrupted, it is still running


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a client stays tied to its loop. In a thread, since a notebook has its own."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # these stop a loop before it has told the caller of them
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


def describe(error: BaseException) -> str:
    """An exception from a user's code in one line, with the place in that code."""
    place = place_of(error)
    return f"{text_of(error)} ({place})" if place else text_of(error)


def text_of(error: BaseException) -> str:
    message = one_line(str(error), 200)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def place_of(error: BaseException) -> str:
    """The last line that it passed in the user's file, as "reward.py line 7". Empty if it passed none."""
    between = [str(Path(module.__file__ or "").parent) for module in (asyncio, futures, importlib)]
    not_theirs = (_LIBRARY, ast.__file__, "<frozen", *between)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(not_theirs)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f"{Path(own[-1].filename).name} line {own[-1].lineno}" if own else ""


def without_partial(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_of(function: Any) -> str:
    """What the metrics and messages call a function. It may be a lambda, a partial or an object."""
    function = without_partial(function)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def source_files(functions: Iterable[Any]) -> list[str]:
    """The files, or notebook cells, in which the user wrote these functions."""
    files = []
    for function in map(without_partial, functions):
        if not inspect.isroutine(function):  # an object with a __call__
            function = type(function).__call__
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code and not code.co_filename.startswith(_LIBRARY):
            files.append(code.co_filename)
    return list(dict.fromkeys(files))
