"""Describe a Python function to the model, as a JSON schema made from its type hints and docstring."""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from nanorl.support.console import UserError
from nanorl.support.signatures import signature
from nanorl.support.user_code import without_partial

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_PLAIN_ENTRY = r"(?m)^ *(\w+)(?: \(.*?\))?: *(.+)"


def schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """As chat templates expect it, and as transformers' `get_json_schema` gives it.

    That function refuses what lacks a hint or an `Args:` section. Here an argument without a hint is a string, and a
    docstring without that section gives its first paragraph and its `argument: ...` lines.
    """
    declared = signature(function)
    function = without_partial(function)
    arguments = [p for p in declared.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    text = (inspect.getdoc(function) or "").strip()
    description, *rest = re.split(r"(Args|Returns|Raises):", text)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    is_google_style = "Args" in sections or not arguments
    if not is_google_style:
        description = " ".join(description.partition("\n\n")[0].split())

    entries = _entries(sections["Args"]) if "Args" in sections else dict(re.findall(_PLAIN_ENTRY, text))
    properties = {}
    for argument in arguments:
        words = _described(entries[argument.name]) if argument.name in entries else {}
        properties[argument.name] = _of_annotation(argument.annotation, function) | words
    parameters: dict[str, Any] = {"type": "object", "properties": properties}
    required = [argument.name for argument in arguments if argument.default is argument.empty]
    if required:
        parameters["required"] = required
    tool = {"name": name, "description": description.strip(), "parameters": parameters}
    if is_google_style and declared.return_annotation is not declared.empty:
        words = {"description": sections["Returns"].strip()} if "Returns" in sections else {}
        tool["return"] = _of_annotation(declared.return_annotation, function) | words
    return {"type": "function", "function": tool}


def _entries(section: str) -> dict[str, str]:
    """Each argument's words in an `Args:` section: its line `name: ...`, and the lines that continue it."""
    entries = {}
    name, indent = "", 0
    for line in section.splitlines():
        start = re.match(r"(\s*)(\w+)(?:\s*\([^()]*\))?:(.*)", line)
        if start and (not name or len(start[1]) <= indent):
            name, indent = start[2], len(start[1])
            entries[name] = start[3].strip()
        elif name:
            entries[name] = f"{entries[name]} {line.strip()}".strip()
    return entries


def _described(words: str) -> dict[str, Any]:
    """An argument's words may end in `(choices: ["a", "b"])`."""
    choices = re.search(r"\(choices:\s*(.*?)\)$", words, re.IGNORECASE)
    if not choices:
        return {"description": words}
    try:
        values = [value.strip() if isinstance(value, str) else value for value in json.loads(choices[1])]
    except (ValueError, TypeError):  # they are no JSON list, so the model reads them as words
        return {"description": words}
    return {"enum": values, "description": words[: choices.start()].strip()}


def _of_annotation(annotation: Any, function: Callable[..., Any]) -> dict[str, Any]:
    """An annotation may be text. Each is evaluated on its own, so that one unknown name does not spoil the others."""
    names = getattr(inspect.unwrap(function), "__globals__", None) or vars(inspect.getmodule(function) or typing)
    try:
        hints = typing.get_type_hints(types.SimpleNamespace(__annotations__={"hint": annotation}), names)
    except Exception:  # a name that is imported only for type checkers, or a remark in place of a type
        return {}
    return _of_hint(hints["hint"])


def _of_hint(hint: Any) -> dict[str, Any]:
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if kind is typing.Literal:
        return _one_of(inner)
    if kind in (typing.Union, types.UnionType):
        return _either(inner)
    if not isinstance(kind, type):
        return {"type": "string"}
    if issubclass(kind, enum.Enum):
        return _one_of(list(kind))
    if kind in _SCALARS:
        return {"type": _SCALARS[kind]}
    if issubclass(kind, Mapping):
        return {"type": "object"} | ({"additionalProperties": _of_hint(inner[1])} if len(inner) == 2 else {})
    if kind is tuple and inner and ... not in inner:
        return {"type": "array", "prefixItems": [_of_hint(each) for each in inner]}
    if issubclass(kind, Collection) and not issubclass(kind, str | bytes):
        return {"type": "array"} | ({"items": _of_hint(inner[0])} if inner else {})
    return {"type": "string"}


def _one_of(choices: Sequence[Any]) -> dict[str, Any]:
    values = [choice.value if isinstance(choice, enum.Enum) else choice for choice in choices]
    if any(type(value) not in _SCALARS for value in values):
        raise UserError(f"a tool's argument has the choices {values}, which JSON cannot hold. Use text or numbers.")
    names = list(dict.fromkeys(_SCALARS[type(value)] for value in values))
    return {"type": names[0] if len(names) == 1 else names, "enum": values}


def _either(hints: Sequence[Any]) -> dict[str, Any]:
    options = [_of_hint(hint) for hint in hints if hint is not type(None)]
    if len(options) == 1:
        union = options[0]
    elif all(list(option) == ["type"] for option in options):
        names = sorted({option["type"] for option in options})
        union = {"type": names[0] if len(names) == 1 else names}
    else:
        union = {"anyOf": options}
    return union | ({"nullable": True} if type(None) in hints else {})
