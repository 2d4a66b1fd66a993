"""From --tools to Python functions: how each is described to the model, and how it is called."""

import inspect
import re
import threading
import time
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nanorl.support.console import UserError, brief
from nanorl.support.user_code import awaited, import_function
from nanorl.tasks.settings import TaskSettings, ToolSpec
from nanorl.tools.calculator import calculator
from nanorl.tools.sandbox import python_tool

Tools = Mapping[str, Callable[..., Any]]
_JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


class Call(NamedTuple):
    name: str = ""
    arguments: Any = None
    result: str = ""  # what the model is told
    failed: bool = False
    seconds: float = 0.0
    turn: int = 0


def load_tools(settings: TaskSettings) -> Tools:
    tools: dict[str, Callable[..., Any]] = {}
    if settings.tools == ("none",):
        return tools
    for spec in settings.tools:
        name, function = _load_tool(spec, settings)
        if name in tools:
            raise UserError(f"--tools has two tools named {name}. Rename one.")
        tools[name] = function
    return tools


def _load_tool(spec: ToolSpec, settings: TaskSettings) -> tuple[str, Callable[..., Any]]:
    if callable(spec):
        name = getattr(spec, "__name__", "")
        if not name.isidentifier():
            raise UserError(f"the model calls a tool by its name, and {brief(spec)} has none. Define it with def.")
        return name, spec
    source, _, name = spec.rpartition(":")
    if source:
        return name, import_function(source, name)
    if name == "calculator":
        return name, calculator
    if name == "python":
        return name, python_tool(settings.tool_seconds, settings.unsandboxed_python)
    raise UserError(f"--tools {spec}: expected calculator, python, file.py:function, or none on its own.")


def schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """As chat templates expect it. The words are the docstring's first paragraph, and its `argument: ...` lines."""
    text, properties, required = inspect.getdoc(function) or "", {}, []
    for argument, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        hint = parameter.annotation
        kind = re.search(rf"\b({'|'.join(_JSON_TYPES)})\b", str(hint).lower())
        described = re.search(rf"^\s*{argument}(?: \(.*?\))?: *(.+)", text, re.MULTILINE)
        properties[argument] = {
            "type": _JSON_TYPES[kind[1]] if kind else "string",
            **({"enum": list(typing.get_args(hint))} if typing.get_origin(hint) is typing.Literal else {}),
            **({"description": described[1]} if described else {}),
        }
        required += [argument] if parameter.default is parameter.empty else []
    parameters = {"type": "object", "properties": properties, "required": required}
    summary = " ".join(text.partition("\n\n")[0].split())
    return {"type": "function", "function": {"name": name, "description": summary, "parameters": parameters}}


def run(tools: Tools, call: Call, seconds: float) -> Call:
    """Whatever goes wrong becomes text for the model: a bad call is its mistake to learn from."""
    if call.failed:
        return call
    if call.name not in tools:
        return failure(call, f"there is no tool {call.name!r:.50}. The tools are {', '.join(tools)}")
    function, began = tools[call.name], time.perf_counter()
    try:
        bound = inspect.signature(function).bind(**call.arguments)
    except TypeError as error:
        return failure(call, f"{error}. The arguments are {', '.join(inspect.signature(function).parameters)}")
    outcome = [failure(call, f"it ran for more than {seconds:g} seconds")]

    def work() -> None:
        try:
            outcome.append(call._replace(result=str(awaited(function(*bound.args, **bound.kwargs)))))
        except (Exception, SystemExit) as error:
            outcome.append(failure(call, str(error) or type(error).__name__))

    # Python cannot stop a thread, so one that overruns is left behind. The sandbox ends its own child in time.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(None if str(function.__module__).startswith("nanorl.") else seconds)
    result = outcome[-1].result.encode(errors="replace").decode()  # half of a surrogate pair cannot be tokenized
    return outcome[-1]._replace(result=result, seconds=time.perf_counter() - began)


def failure(call: Call, reason: str) -> Call:
    return call._replace(result=f"Error: {reason}", failed=True)
