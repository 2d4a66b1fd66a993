"""A dataclass of documented settings, and the checks on their values. flags.py gives it a command line."""

import dataclasses
import difflib
import functools
import math
import numbers
import operator
import os
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, Literal

from nanorl.support.console import UserError, brief, flag
from nanorl.support.peer_names import PEER_NAMES

_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
_EXPECTED = {int: "a whole number", float: "a finite number", bool: "true or false", str: "some text"}


def setting(default: Any, help: str, check: Callable[[str, Any], Any] | None = None, **limits: float) -> Any:
    """A documented field. Its limits are `least`, `above`, `most` and `below`.

    A field that also takes Python objects has its own `check(name, value)`, which returns the value to keep.
    """
    metadata = {"help": help, "check": check, **limits}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, hash=False, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def defaults_of(settings: Any) -> dict[str, Any]:
    fields = dataclasses.fields(settings)
    return {each.name: each.default_factory() if callable(each.default_factory) else each.default for each in fields}


@functools.cache
def kinds_of(settings: Any) -> dict[str, Any]:
    """Each field's type as a flag. Of a union such as `str | None`, that is the first member."""
    kinds = {}
    for name, hint in typing.get_type_hints(settings).items():
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        kinds[name] = typing.get_args(hint)[0] if is_union else hint
    return kinds


def unknown_setting(name: str, known: Collection[str], algo: object, spell: Callable[[str], str] = str) -> UserError:
    word = name.lstrip("-").replace("-", "_").rpartition(".")[2]  # verl's names have dots
    meant = [ours for ours in known if word in PEER_NAMES.get(ours, ())] or difflib.get_close_matches(word, known)
    if f"{algo}_{word}" in known:  # such as dpo_beta
        meant = [f"{algo}_{word}"]
    hint = f"Did you mean {spell(meant[0])}?" if meant else "See --help-all."
    return UserError(f"there is no setting {name}. {hint}")


def checked(settings: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, each of its field's type and within its limits. They may come from flags, TOML or Python."""
    known = {field.name: field for field in dataclasses.fields(settings)}
    result: dict[str, Any] = {}
    for name, value in values.items():
        if name not in known:
            raise unknown_setting(name, known, values.get("algo"))
        field = known[name]
        if value is None and field.default is None:
            result[name] = None
        elif field.metadata["check"]:
            result[name] = field.metadata["check"](name, value)
        else:
            result[name] = typed(name, value, kinds_of(settings)[name])
            _check_limits(name, result[name], field.metadata)
    return result


class Texts(tuple[str, ...]):
    """The values of a repeated flag. As data they are always paths, where a list from Python may hold prompts."""


def checked_as_flags(settings: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """For values from the command line, a recipe or config.json."""
    return checked(settings, _with_texts(values))


def _with_texts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _with_texts(item) for name, item in value.items()}
    return Texts(value) if isinstance(value, list) else value


def _check_limits(name: str, value: Any, metadata: Mapping[str, Any]) -> None:
    for limit, (holds, words) in _LIMITS.items():
        if limit in metadata and not holds(value, metadata[limit]):
            raise UserError(f"{flag(name)} must be {words} {metadata[limit]}, not {brief(value)}.")


def typed(name: str, value: Any, kind: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if typing.get_origin(kind) is tuple:
        return tuple(typed(name, item, str) for item in as_items(value))
    if typing.get_origin(kind) is dict:
        return _as_mapping(name, value)
    if typing.get_origin(kind) is Literal:
        valid = isinstance(value, str) and value in typing.get_args(kind)
        expected = "one of " + ", ".join(typing.get_args(kind))
    else:
        valid, expected = _is_a(value, kind), _EXPECTED[kind]
    if not valid:
        raise UserError(f"{flag(name)} must be {expected}, not {brief(value)}.")
    return kind(value) if kind in (int, float) else value  # NumPy's numbers become Python's


def path_text(name: str, value: Any) -> str:
    """The check of a setting that may name a file. The system would refuse a long text, with all of it quoted."""
    text: str = typed(name, value, str)
    longest_part = max(len(part.encode(errors="replace")) for part in re.split(r"[/\\]", text))
    if "\n" in text or "\0" in text or longest_part > 255 or len(text) > 4000:
        raise UserError(f"{flag(name)} takes a name or a path, and {brief(text)} is neither.")
    return text


def _is_a(value: Any, kind: type) -> bool:
    if kind in (int, float):
        is_number = isinstance(value, numbers.Integral if kind is int else numbers.Real)
        return is_number and not isinstance(value, bool) and abs(value) < math.inf
    return type(value) is kind and value != ""


def as_items(value: Any) -> list[Any]:
    """A repeatable setting may also be given one value."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_mapping(name: str, value: Any) -> dict[str, Any]:
    """From a dict, or from the NAME=VALUE texts of a repeated flag."""
    if isinstance(value, Mapping):
        return {str(key).replace("-", "_"): item for key, item in value.items()}
    mapping = {}
    for spec in as_items(value):
        key, equals, text = typed(name, spec, str).partition("=")
        if not (key and equals):
            raise UserError(f"{flag(name)} takes NAME=VALUE, not {brief(spec)}.")
        mapping[key.replace("-", "_")] = text
    return mapping


def declared_settings(declared: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """An algorithm's own settings: its defaults, with `values` over them. Each has the type of its default."""
    for name, default in declared.items():
        if type(default) not in _EXPECTED or not name.isidentifier():
            raise UserError(
                f"the algorithm declares the setting {brief(name)} as {brief(default)}. "
                "Give it a Python name, and a default that is a number, true or false, or text."
            )
    result = dict(declared)
    for name, value in values.items():
        if name not in declared:
            has = f"It declares {', '.join(declared)}." if declared else "It declares none: see docs/algorithms.md."
            raise UserError(f"--set {name}: the algorithm has no such setting. {has}")
        kind = type(declared[name])
        parsed = _parsed(value, kind) if isinstance(value, str) else value
        if not (_is_a(parsed, kind) or (kind is str and parsed == "")):
            raise UserError(f"--set {name} must be {_EXPECTED[kind]}, like its default, not {brief(value)}.")
        result[name] = kind(parsed)
    return result


def _parsed(text: str, kind: type) -> Any:
    """The value that `text` stands for, or the text itself if there is none of that kind."""
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    with suppress(ValueError):
        return kind(text)
    return text
