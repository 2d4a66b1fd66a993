"""A model's chat templates: Jinja programs that turn a list of messages into the text that the model reads."""

import functools
import io
import json
import math
import re
import time
from pathlib import Path
from typing import Any, Literal, NoReturn

import jinja2.sandbox
from jinja2 import nodes
from jinja2.runtime import Context

from nanorl.support.console import UserError
from nanorl.support.text import decode, read_bytes

_LONGEST_SOURCE, _LONGEST_TEXT = 1_000_000, 10_000_000  # characters
_SECONDS = 5  # of CPU time, for one conversation
_DEADLINE = "its deadline"  # a template cannot set a variable with a space in its name


def read_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """By name: `default`, and sometimes `tool_use`. Template files win over tokenizer_config.json's `settings`."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    stored = settings.get("chat_template")
    if files:
        templates = {name: decode(read_bytes(path), str(path), ["utf-8-sig"]) for name, path in files.items()}
    elif isinstance(stored, list):
        templates = {each["name"]: each["template"] for each in stored}
    else:
        templates = stored if isinstance(stored, dict) else {"default": stored or ""}
    return {name: source for name, source in templates.items() if source}


def fill(source: str, variables: dict[str, Any]) -> str:
    text = io.StringIO()
    try:
        for piece in _compiled(source).generate(variables | {_DEADLINE: time.thread_time() + _SECONDS}):
            _check_length(text.tell() + len(piece))
            text.write(piece)
    except Exception as error:  # a template is a program, and can raise anything
        raise UserError(f"the model's chat template failed: {error}. Change the messages, or give --raw.") from None
    return text.getvalue()


@functools.cache
def shows(source: str, part: Literal["tools", "tool_calls"]) -> bool:
    """Whether the template writes this part. Many have no place for tools, and leave them out with no error."""
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "A text."}}}
    function = {"name": "probe_of_tools", "description": "A tool.", "parameters": parameters}
    call = {"id": "123456789", "type": "function", "function": {"name": "probe_of_tool_calls", "arguments": {"x": "y"}}}
    messages: list[dict[str, Any]] = [{"role": "user", "content": "?"}]
    if part == "tool_calls":
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
    variables = {"messages": messages, "tools": [{"type": "function", "function": function}]}
    try:
        return f"probe_of_{part}" in fill(source, variables | {"bos_token": "", "eos_token": "", "strftime_now": str})
    except UserError:
        return False


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    _check_length(len(source), _LONGEST_SOURCE)
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.globals |= {"raise_exception": _fail, "dict": _DictMaker(), "namespace": _Namespace}
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML
    sandbox.filters["within_limits"] = _within_limits
    # {% generation %} only labels the assistant's text for transformers, so it becomes a plain block.
    tree = sandbox.parse(re.sub(r"({%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%})", r"\1with", source))
    # To run long or to grow a value, a template must start loops, assign variables or call macros.
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _watched(loop.iter)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _watched(assignment.node)
    for call in list(tree.find_all(nodes.Call)):
        call.args = list(map(_watched, call.args))
    return sandbox.from_string(tree)


def _watched(value: nodes.Node) -> nodes.Expr:
    return nodes.Filter(value, "within_limits", [], [], None, None, lineno=value.lineno, environment=value.environment)


@jinja2.pass_context
def _within_limits(context: Context, value: Any) -> Any:
    if time.thread_time() > context[_DEADLINE]:
        _fail(f"it ran for more than the limit of {_SECONDS} seconds")
    _check_length(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


def _check_length(length: int, longest: int = _LONGEST_TEXT) -> None:
    if length > longest:
        _fail(f"it holds a text over the limit of {longest:,} characters")


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """A template is a stranger's code."""

    intercepted_binops = frozenset({"*", "**"})  # one of these alone could fill the memory

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            math.pow(left, right)  # it raises OverflowError
        for repeated, times in [(left, right), (right, left)]:
            _check_length(len(repeated) * times if isinstance(repeated, str | list | tuple) else 0)
        return super().call_binop(context, operator, left, right)


class _DictMaker:
    """Through the class `dict` itself, a template could change a message: dict.clear(message)."""

    __call__, fromkeys = dict, dict.fromkeys


class _Namespace(jinja2.utils.Namespace):
    def __init__(self, /, *items: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):  # Python and Jinja look such names up, and would call what they find
            _fail(f"a name in a namespace may not start with an underscore, as {name} does")
        super().__setitem__(name, value)
