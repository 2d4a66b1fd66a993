"""From a dataclass of documented settings to a command line, and from its values back to flags."""

import argparse
import dataclasses
import os
import shlex
import subprocess
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn

from nanorl.support.console import UserError, brief, flag
from nanorl.support.settings import checked_as_flags, default_of, kinds_of, unknown_setting


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help lists the flags.")


def parse_flags(
    settings: Any, argv: Sequence[str], *, program: str, first: Sequence[str] = (), positional: str = ""
) -> dict[str, Any]:
    """The settings that `argv` gives, and only those. In --help, the `first` ones lead."""
    usage = f"{program} [flags]" + (f" [{positional}]" if positional else "")
    parser = _Parser(program, usage, settings.__doc__.partition("\n\n")[0], allow_abbrev=False)
    parser.argument_default = argparse.SUPPRESS
    more = parser.add_argument_group("more options") if first else parser
    fields = {field.name: field for field in dataclasses.fields(settings)}
    for name in dict.fromkeys([*first, *fields]):
        options = _options(fields[name], kinds_of(settings)[name], name == positional)
        group = parser if name in first else more
        group.add_argument(name if name == positional else flag(name), **options)

    given, unknown = parser.parse_known_args(argv)
    for word in unknown:
        if word.startswith("--"):
            raise unknown_setting(word.partition("=")[0], [flag(name) for name in fields])
    positionals = getattr(given, positional, None)
    if isinstance(positionals, list):  # argparse stops collecting them at a flag
        positionals += unknown
    elif unknown:
        raise UserError(f"unexpected argument {brief(unknown[0])}. Put quotes around text that has spaces in it.")
    return checked_as_flags(settings, vars(given))


def _options(field: "dataclasses.Field[Any]", kind: Any, is_positional: bool) -> dict[str, Any]:
    """The keyword arguments of `add_argument`."""
    help = field.metadata["help"]
    if default_of(field) not in (None, (), {}) and kind is not bool:
        help += f" (default: {field.default})"
    options: dict[str, Any] = {"help": help.replace("%", "%%")}
    is_repeatable = typing.get_origin(kind) in (tuple, dict)
    if is_positional:
        return options | {"nargs": "*" if is_repeatable else "?"}
    if is_repeatable:
        return options | {"action": "append", "metavar": "SPEC"}
    if kind is bool:
        return options | {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(kind) is Literal:
        return options | {"metavar": "{" + ",".join(typing.get_args(kind)) + "}"}
    return options | {"type": kind, "metavar": {int: "N", float: "X"}.get(kind)}


def as_flags(values: Mapping[str, Any]) -> str:
    """The flags that give these values, quoted for this system's shell."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
            continue
        if isinstance(value, dict):
            value = tuple(f"{key}={item}" for key, item in value.items())
        for item in value if isinstance(value, tuple) else [value]:
            if str(item).startswith("-"):  # argparse would take it for a flag
                words.append(f"{flag(name)}={item}")
            elif item is not None:
                words += [flag(name), str(item)]
    return shlex.join(words) if os.name == "posix" else subprocess.list2cmdline(words)
