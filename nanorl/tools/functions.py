"""From --tools to Python functions: how each is found, and how it is called."""

import copy
import inspect
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nanorl.data.cells import size_of
from nanorl.data.settings import TaskSettings, ToolSpec
from nanorl.support import guest
from nanorl.support.console import UserError, brief, warn
from nanorl.support.signatures import signature
from nanorl.support.user_code import awaited, describe, import_function, name_of
from nanorl.tools.calculator import calculator
from nanorl.tools.sandbox import python_tool

_warned: set[tuple[str, str]] = set()  # (a tool's name, what went wrong)

Tools = Mapping[str, Callable[..., Any]]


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
        found = _trial_methods(function) if _has_state(function) else {name: function}
        repeated = found.keys() & tools.keys()
        if repeated:
            raise UserError(f"--tools has two tools named {min(repeated)}. Rename one.")
        tools |= found
    return tools


def tool_class(specs: Sequence[ToolSpec]) -> type | None:
    """The class among them whose objects are tools with state."""
    classes = [tool for tool in map(_own_tool, specs) if _has_state(tool)]
    if len(classes) > 1:
        raise UserError("--tools takes only one class. Put the methods of the others into it.")
    return classes[0] if classes else None


def methods_of(instance: Any) -> dict[str, Callable[..., Any]]:
    """As in TRL, every public method is a tool, except these two."""
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_")]
    return {name: getattr(instance, name) for name in names if name not in ("reset", "get_reward")}


def _has_state(tool: Any) -> bool:
    if inspect.isclass(tool) and hasattr(tool, "get_reward") and not hasattr(tool, "reset"):
        raise UserError(f"the class {name_of(tool)} needs a reset method, to be a class of tools.")
    return inspect.isclass(tool) and hasattr(tool, "reset")


def _trial_methods(with_state: Callable[[], Any]) -> dict[str, Callable[..., Any]]:
    """They describe the tools to the model. Each episode calls those of its own object."""
    name = f"the class {name_of(with_state)}"
    try:
        methods = methods_of(guest.call(name, with_state))
    except guest.Failed as failure:
        raise UserError(f"{name} raised {describe(failure.error)}.") from failure.error
    if not methods:
        raise UserError(f"{name} has no method besides reset and get_reward, and so no tool.")
    return methods


def _own_tool(spec: ToolSpec) -> Any:
    if callable(spec):
        return spec
    source, _, name = spec.rpartition(":")
    return import_function(source, name) if source else None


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
    raise UserError(
        f"--tools {spec}: expected calculator, python, file.py:function, file.py:Class, or none on its own."
    )


def run(tools: Tools, call: Call, seconds: float) -> Call:
    """Whatever goes wrong becomes text for the model: a bad call is its mistake to learn from."""
    if call.failed:
        return call
    try:
        size_of(call.arguments, "an argument")
    except UserError as error:
        return failure(call._replace(arguments=None), str(error))
    if call.name not in tools:
        return failure(call, f"there is no tool {call.name!r:.50}. The tools are {', '.join(tools)}")
    function, began = tools[call.name], time.perf_counter()
    try:
        bound = signature(function).bind(**copy.deepcopy(call.arguments))
    except TypeError as error:
        return failure(call, f"{error}. The arguments are {', '.join(signature(function).parameters)}")
    outcome = [failure(call, f"it ran for more than {seconds:g} seconds")]
    is_ours = str(function.__module__).startswith("nanorl.")

    def work() -> None:
        try:
            result = function(*bound.args, **bound.kwargs)
            if inspect.isawaitable(result):
                result = awaited(result)
            outcome.append(call._replace(result=str(result)))
        except Exception as error:
            if not is_ours:  # it may be a mistake of the user's, and not of the model's
                _warn_once(call.name, f"raised {describe(error)}", topic=type(error).__name__)
            outcome.append(failure(call, str(error) or type(error).__name__))
        except BaseException as error:
            _warn_once(call.name, f"raised {type(error).__name__}", topic="exit")
            outcome.append(failure(call, f"it ended with {error!r}"))

    # Python cannot stop a thread, so one that overruns is left behind. The sandbox ends its own child in time.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(None if is_ours else seconds)
    if len(outcome) == 1:
        _warn_once(call.name, f"ran for more than --tool-seconds {seconds:g}", topic="time")
    result = outcome[-1].result.encode(errors="replace").decode()  # half of a surrogate pair cannot be tokenized
    return outcome[-1]._replace(result=result, seconds=time.perf_counter() - began)


def _warn_once(name: str, what_happened: str, topic: str) -> None:
    if (name, topic) not in _warned:
        _warned.add((name, topic))
        warn(f"the tool {name} {what_happened}. The model gets an error, and the run goes on.")


def failure(call: Call, reason: str) -> Call:
    return call._replace(result=f"Error: {reason}", failed=True)
