"""From --tools to Python functions: how each is described to the model, and how it is called."""

import inspect
import re
import threading
import time
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nanorl.console import UserError
from nanorl.task_settings import TaskSettings
from nanorl.tools.calculator import calculator
from nanorl.tools.sandbox import python_tool
from nanorl.user_code import awaited, import_function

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
    for spec in settings.tools:
        source, _, name = spec.rpartition(":")
        if name in tools:
            raise UserError(f"--tools has two tools named {name}. Rename one.")
        if source:
            tools[name] = import_function(source, name)
        elif name == "calculator":
            tools[name] = calculator
        elif name == "python":
            tools[name] = python_tool(settings.tool_seconds, settings.unsandboxed_python)
        elif settings.tools != ("none",):
            raise UserError(f"--tools {spec}: expected calculator, python, file.py:function, or none on its own.")
    return tools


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
    worker.join(None if function.__module__.startswith("nanorl.") else seconds)
    result = outcome[-1].result.encode(errors="replace").decode()  # half of a surrogate pair cannot be tokenized
    return outcome[-1]._replace(result=result, seconds=time.perf_counter() - began)


def failure(call: Call, reason: str) -> Call:
    return call._replace(result=f"Error: {reason}", failed=True)
