"""Chat messages, from the forms that data sets use to the one that chat templates expect."""

import json
import re
from contextlib import suppress
from typing import Any

from nanorl.data.cells import parsed, size_of
from nanorl.pretrained.chat import Message, Prompt, as_answer, as_messages
from nanorl.support.console import UserError, brief

# A template may skip a role that it does not know, so every other name is refused.
_NAMES_OF_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "ai", "bot", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLES = {name: role for role, names in _NAMES_OF_ROLES.items() for name in names}
_CALLS = ("function_call", "tool_call")  # the text of such a message is a tool call, as JSON
_START_OF_A_CHAT = re.compile(rf"""\s*\[\s*\{{(.*?,)?\s*["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.I)


def text_or_messages(cell: Any, origin: str) -> str | list[Message] | None:
    """A cell of a prompt or completion column. JSON that is not a conversation stays text."""
    if cell is None or (isinstance(cell, str) and not cell.lstrip().startswith(("[", "{"))):
        return cell
    value = parsed(cell, origin)
    items = value if isinstance(value, list) else [value]
    if isinstance(cell, list) or (items and all(map(_is_message, items))):
        return [_message(item, origin) for item in items or [None]]
    if isinstance(value, str) and _START_OF_A_CHAT.match(value):  # as text, it would show the model its answer
        raise UserError(f"{origin} has a list of messages that is cut off, or is not valid JSON: {brief(cell)}")
    if isinstance(cell, dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)


def history_in(cell: Any, origin: str) -> list[Message]:
    """Earlier turns: as messages, or as [question, answer] lists."""
    turns = _list_in(cell, origin)
    if turns is not None and all(map(_is_message, turns)):
        return [_message(turn, origin) for turn in turns]
    if turns is None or not all(
        isinstance(turn, list | tuple) and list(map(type, turn)) == [str, str] for turn in turns
    ):
        raise UserError(
            f"{origin}: a history must be messages, or [question, answer] lists, and not {brief(cell)}. "
            "If the column is something else, give --history-column none."
        )
    return [message for question, answer in turns for message in (*as_messages(question), as_answer(answer))]


def tools_in(cell: Any, origin: str) -> list[dict[str, Any]]:
    """JSON schemas, as chat templates take them: each has a `function`."""
    listed, schemas = _list_in(cell, origin), []
    for tool in [cell] if listed is None else [parsed(each, origin) for each in listed]:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise UserError(
                f'{origin}: a tool must be a schema like {{"name": ..., "parameters": ...}}, and not {brief(tool)}. '
                "If the column is something else, give --tools-column none."
            )
        schemas.append(_without_nulls(tool if "function" in tool else {"type": "function", "function": tool}))
    return schemas


def _list_in(cell: Any, origin: str) -> list[Any] | None:
    """A table holds a list as text. An empty cell is an empty list."""
    value = parsed(cell, origin, is_nested=True) or []
    return [value] if isinstance(value, dict) else value if isinstance(value, list) else None


def last_question(chat: list[Message]) -> int:
    """The index of the last user message, or -1."""
    return max((index for index, message in enumerate(chat) if message["role"] == "user"), default=-1)


def holds_prompt(chat: list[Message], prompt: Prompt) -> bool:
    texts = {message["content"].strip() for message in chat}
    asked = {message["content"].strip() for message in as_messages(prompt)}
    return all(any(part in text for text in texts) for part in asked - texts)


def after_prompt(prompt: Prompt, turns: list[Message]) -> list[Message]:
    """The whole conversation. Many data sets ask the question again in the `turns`, and it must stand only once."""
    asked = as_messages(prompt)
    if not prompt or turns[: len(asked)] == asked:
        return turns
    if asked[-1] == turns[0]:
        return asked[:-1] + turns
    system = turns[:1] if turns[0]["role"] == "system" else []
    rest = turns[len(system) :]
    if rest and rest[0]["role"] == asked[-1]["role"] == "user":  # if it is another question, a warning says so
        return turns
    return system + asked + rest


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return item.keys() >= {"from", "value"} or (
        "role" in item and bool(item.keys() & {"content", *_CALLS, "tool_calls"})
    )


def _message(item: Any, origin: str) -> Message:
    message = _without_nulls(item) if isinstance(item, dict) else {}
    if "from" in message and "role" not in message:  # ShareGPT's names
        message = {"role": message.pop("from"), "content": message.pop("value", None)} | message
    name = message.get("role")
    calls = message.pop("function_call", None) or message.get("tool_calls") or []  # the first is OpenAI's older name
    if isinstance(calls, str) and calls.strip() in ("[]", "null"):
        calls = []
    content = message.get("content", "" if calls else None)
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    elif isinstance(content, dict | list) and _ROLES.get(str(name).lower()) == "tool":
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not (isinstance(name, str) and isinstance(content, str)):
        raise UserError(
            f'{origin}: expected text, or messages of text like {{"role": "user", "content": "..."}}, '
            f"and not {brief(item)}."
        )

    name = name.strip().lower()
    if name not in _ROLES:
        raise UserError(
            f"{origin} has a message with the role {brief(message['role'])}, which a chat template may drop. "
            "Rename it to system, user, assistant or tool."
        )
    if name in _CALLS:
        content, calls = "", content
    message |= {"role": _ROLES[name], "content": content, "tool_calls": _tool_calls(calls, origin)}
    return {field: value for field, value in message.items() if value != []}


def _tool_calls(cell: Any, origin: str) -> list[dict[str, Any]]:
    """As transformers takes them: each has a `function`, whose arguments are a dict and not JSON text."""
    given = parsed(cell.strip(), origin) if isinstance(cell, str) else cell
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise UserError(f'{origin}: a tool call must be like {{"name": ..., "arguments": ...}}, not {brief(call)}.')
        arguments = function.get("arguments", function.get("parameters", {}))
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        size_of(arguments, origin)
        labels = call if "function" in call else {"type": "function"} | {key: call[key] for key in call.keys() & {"id"}}
        calls.append(labels | {"function": {"name": function["name"], "arguments": arguments}})
    return calls


def _without_nulls(value: Any) -> Any:
    """Parquet gives every message the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
