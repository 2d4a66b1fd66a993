"""Reading the calls in a model's turn. Each family of models has learned its own way to write them.

Qwen, Granite, SmolLM3   <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>
Llama 3                  {"name": "add", "parameters": {"a": 1}}
Qwen3.5                  <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
LFM2                     <|tool_call_start|>[add(a=1)]<|tool_call_end|>
"""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nanorl.pretrained.chat import CALL_SHAPE
from nanorl.tools.functions import Call, failure

OPENERS = ("<tool_call>", "<|tool_call_start|>")
Parameters = Mapping[str, Mapping[str, Any]]  # a tool's name -> the JSON schema of each of its parameters

_BARE = re.compile(r'"name"\s*:\s*"[^"]*"\s*,\s*"(parameters|arguments)"')
_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?", re.DOTALL)
_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def calls_in(text: str, parameters: Parameters) -> list[Call]:
    if (bare := text.removeprefix("<|python_tag|>")).startswith("{") and _BARE.search(bare):
        return [from_json(bare)]
    calls = []
    for call in _between(text, "<tool_call>", "</tool_call>"):
        calls.append(_from_xml(call, parameters) if call.lstrip().startswith("<") else from_json(call))
    for several in _between(text, "<|tool_call_start|>", "<|tool_call_end|>"):
        calls += _from_python(several)
    return calls


def _between(text: str, opener: str, closer: str) -> list[str]:
    return [part.partition(closer)[0] for part in text.split(opener)[1:]]


def from_json(text: str) -> Call:
    try:
        call = json.loads(text, strict=False)  # models leave real newlines in code
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(call["name"], str) and isinstance(arguments, dict):
            return Call(call["name"], arguments)
    except (ValueError, RecursionError, AttributeError, KeyError):
        pass
    return failure(Call(), f"a call must be whole JSON, like {CALL_SHAPE}")


def _from_xml(text: str, parameters: Parameters) -> Call:
    """It only looks like XML: nothing is escaped, and a text has no quotes. So only the schema tells 7 from "7"."""
    function = _FUNCTION.fullmatch(text)
    *parts, rest = function[2].split("</parameter>") if function else [""]
    given = [found.groups() for found in map(_PARAMETER.fullmatch, parts) if found]
    if not function or rest.strip() or len(given) < len(parts):
        return failure(Call(), "a call must be whole, like <function=NAME><parameter=NAME>...</parameter></function>")
    schemas = parameters.get(function[1], {})
    return Call(function[1], {name: _typed(value, schemas.get(name, {})) for name, value in given})


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    is_null = schema.get("nullable") and text in ("None", "null")
    if is_null or "string" not in schema.get("type", ""):
        with suppress(*_UNREADABLE):
            return json.loads(text, strict=False)
        with suppress(*_UNREADABLE):  # the template writes True and None as Python does
            return _literal(text)
    return text


def _from_python(text: str) -> list[Call]:
    """The text is parsed, and never run."""
    with suppress(*_UNREADABLE):
        tree = ast.parse(text.strip(), mode="eval").body
        nodes = tree.elts if isinstance(tree, ast.List) else [tree]
        calls = [
            Call(ast.unparse(node.func), {keyword.arg: _literal(keyword.value) for keyword in node.keywords})
            for node in nodes
            if isinstance(node, ast.Call) and not node.args and all(keyword.arg for keyword in node.keywords)
        ]
        if calls and len(calls) == len(nodes):
            return calls
    return [failure(Call(), 'a call must give each argument a name and a plain value, like [NAME(x="text", y=1)]')]


def _literal(python: str | ast.expr) -> Any:
    """A value that JSON has too, since calls are saved as JSON."""
    return json.loads(json.dumps(ast.literal_eval(python)))
