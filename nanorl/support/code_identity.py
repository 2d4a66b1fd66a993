"""What a user's code consists of: the files that it imports, and the values that are bound to its functions."""

import argparse
import ast
import dataclasses
import functools
import importlib.machinery
import importlib.util
import inspect
import re
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanorl.support.files import digest, tensor_checksum

_NOT_THE_USERS = (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")))
_DEEPEST = 12  # objects within objects


def with_imports(files: Iterable[str]) -> list[str]:
    """These files, and every file of the user's that they import, even inside a function. Nothing is run."""
    found = [file for file in dict.fromkeys(files) if Path(file).is_file()]
    for file in found:  # the list grows
        for level, name in _imports(Path(file).read_bytes()):
            folder = [str(Path(file, *[".."] * level).resolve())] if level else None
            found += [each for each in _files_of(name, folder) if _is_the_users(each) and each not in found]
    return found


@functools.cache
def _imports(source: bytes) -> list[tuple[int, str]]:
    """The leading dots and the name of all that may be a module."""
    names: list[tuple[int, str]] = []
    with suppress(SyntaxError, ValueError):  # a file may be broken, and never be imported
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
                names += [(0, str(name.value)) for name in node.args[:1] if isinstance(name, ast.Constant)]
    return names


def _files_of(module: str, folders: Iterable[str] | None) -> Iterator[str]:
    """Of a module and of the packages around it. Without `folders`, Python's own search finds the first."""
    for part in module.split("."):
        try:
            if folders is None:
                spec = importlib.util.find_spec(part)
            else:
                spec = importlib.machinery.PathFinder.find_spec(part, list(folders))
        except (ValueError, ImportError):  # such as for __main__
            return
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_file():
            yield str(Path(spec.origin).resolve())
        folders = spec.submodule_search_locations or []


def _is_the_users(file: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return not is_installed and not any(map(Path(file).is_relative_to, _NOT_THE_USERS))


def bound_values(value: Any, name: str, seen: dict[int, Any] | None = None, depth: int = 0) -> dict[str, str]:
    """All that a function or an object holds, by names such as `reward:k`.

    A number is given as it is. Anything else is a checksum, since it may be large, or a secret such as an API key.
    """
    seen = {} if seen is None else seen
    if isinstance(value, int | float | None):
        return {name: repr(value)}
    with suppress(TypeError, ValueError, RecursionError):  # plain data, which may be a whole data set
        return {name: digest(value)[:8]}
    parts = _parts_of(value)
    if parts is None:
        return {name: digest(_content_of(value))[:8]}
    if id(value) in seen or depth == _DEEPEST:
        return {}
    seen[id(value)] = value
    found: dict[str, str] = {}
    for key, part in parts.items():
        found |= bound_values(part, f"{name}:{key}" if key else name, seen, depth + 1)
    is_one_thing = isinstance(value, Mapping | list | tuple | set | frozenset | types.CodeType)
    return {name: digest(found)[:8]} if is_one_thing else found


def _parts_of(value: Any) -> dict[str, Any] | None:
    """None for what we do not look into: text, and the functions and objects of a library."""
    if isinstance(value, Mapping):
        return {str(_content_of(key)): item for key, item in list(value.items())}
    if isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else sorted(value, key=repr)  # a set's order is random
        return {str(number): item for number, item in enumerate(items)}
    if isinstance(value, functools.partial):
        return {"": value.func, "arguments": value.args} | value.keywords
    if inspect.ismethod(value):
        return {"": value.__self__, "method": value.__func__}
    if inspect.iscode(value):
        return {"bytes": value.co_code, "constants": value.co_consts, "names": value.co_names}
    if inspect.isfunction(value) and _is_the_users(value.__code__.co_filename):
        return _parts_of_function(value)
    if "__wrapped__" in getattr(value, "__dict__", ()):  # a library's decorator
        return {"": value.__wrapped__}
    kind = value if inspect.isclass(value) else type(value)
    module = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_own = kind.__module__ == "__main__" or (module and _is_the_users(module))
    if inspect.isclass(value):
        attributes = {key: x for key, x in vars(value).items() if not key.startswith("__") or inspect.isfunction(x)}
        return attributes | {"bases": value.__bases__} if is_own else None
    if is_own or dataclasses.is_dataclass(value) or kind in (types.SimpleNamespace, argparse.Namespace):
        slots = [key for key, _ in inspect.getmembers(kind, inspect.ismemberdescriptor) if not key.startswith("__")]
        return {"class": kind} | {key: getattr(value, key, None) for key in slots} | getattr(value, "__dict__", {})
    model = getattr(value, "__dict__", {}).get("model", value)  # as in a Policy, or a pipeline of transformers
    return {"weights": model.state_dict()} if isinstance(model, torch.nn.Module) else None


def _parts_of_function(function: types.FunctionType) -> dict[str, Any]:
    """Its code, its defaults, and the variables around it that it reads."""
    codes = [function.__code__]
    for code in codes:  # a comprehension or an inner function has code of its own
        codes += filter(inspect.iscode, code.co_consts)
    parts = {key: function.__globals__[key] for code in codes for key in code.co_names if key in function.__globals__}
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            parts[key] = cell.cell_contents
    return parts | {"code": function.__code__, "defaults": [function.__defaults__, function.__kwdefaults__]}


def _content_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tensor_checksum(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:  # its text leaves most of the numbers out
        return value.shape, zlib.crc32(value.tobytes())
    if inspect.ismodule(value):
        return value.__name__
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))  # an address is another one in every process
