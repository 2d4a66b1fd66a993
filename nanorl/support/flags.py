"""From a dataclass of documented settings to a command line, and from its values back to flags."""

import argparse
import dataclasses
import inspect
import os
import re
import shlex
import subprocess
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

from nanorl.support.console import UserError, brief, flag
from nanorl.support.settings import checked_as_flags, defaults_of, kinds_of, unknown_setting


class HelpPage(NamedTuple):
    groups: Mapping[str, Sequence[str]]  # a title -> its settings. A setting that is in no group is not shown.
    defaults: Mapping[str, object]
    examples: str = ""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help-all lists the flags.")


def parse_flags(
    settings: Any, argv: Sequence[str], *, program: str, page: HelpPage | None = None, positional: str = ""
) -> dict[str, Any]:
    """The settings that `argv` gives, and only those."""
    fields = {field.name: field for field in dataclasses.fields(settings)}
    page = page or HelpPage({"Flags": list(fields)}, defaults_of(settings))
    usage = f"{program} [flags]" + (f" [{positional}]" if positional else "")
    parser = _Parser(program, usage, inspect.cleandoc(settings.__doc__).partition("\n\n")[0], page.examples)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.allow_abbrev, parser.argument_default = False, argparse.SUPPRESS
    parser.add_argument("--help-all", action="help", help="show every flag and exit")
    shown: dict[str, Any] = {}  # a setting -> its group
    for title, names in page.groups.items():
        shown |= dict.fromkeys(names, parser.add_argument_group(title))
    for name in dict.fromkeys([*shown, *fields]):
        options = _options(fields[name], kinds_of(settings)[name], page.defaults[name], name == positional)
        if name not in shown:
            options["help"] = argparse.SUPPRESS
        shown.get(name, parser).add_argument(name if name == positional else flag(name), **options)

    given, unknown = parser.parse_known_args(argv)
    for word in unknown:
        if word.startswith("--") or (not positional and re.match(r"[a-z_.]+=", word)):  # verl takes NAME=VALUE
            raise unknown_setting(word.partition("=")[0], fields, vars(given).get("algo"), flag)
    positionals = getattr(given, positional, None)
    if isinstance(positionals, list):  # argparse stops collecting them at a flag
        positionals += unknown
    elif unknown:
        raise UserError(f"unexpected argument {brief(unknown[0])}. Put quotes around text that has spaces in it.")
    return checked_as_flags(settings, vars(given))


def _options(field: "dataclasses.Field[Any]", kind: Any, default: object, is_positional: bool) -> dict[str, Any]:
    """The keyword arguments of `add_argument`."""
    help = field.metadata["help"]
    if default not in (None, (), {}) and default is not False:
        help += f" (default: {default})"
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
