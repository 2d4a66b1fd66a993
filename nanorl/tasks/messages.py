"""Chat messages, from the forms that data sets use to the one that chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from nanorl.pretrained.tokenizer import Message
from nanorl.support.console import UserError, brief
from nanorl.tasks.cells import parsed

# A template may skip a role that it does not know, so every other name is refused.
_NAMES_OF_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "ai", "bot", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLES = {name: role for role, names in _NAMES_OF_ROLES.items() for name in names}
_CALLS = ("function_call", "tool_call")  # the text of such a message is a tool call, as JSON


def text_or_messages(cell: Any, origin: str) -> str | list[Message] | None:
    """A cell of a prompt or completion column. JSON that is not a conversation stays text."""
    value = parsed(cell)
    items = value if isinstance(value, list) else [value]
    if isinstance(cell, list) or (items and all(map(_is_message, items))):
        return [_message(item, origin) for item in items or [None]]
    if isinstance(cell, dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return None if cell is None else str(cell)


def last_question(chat: list[Message]) -> int:
    """The index of the last user message, or -1."""
    return max((index for index, message in enumerate(chat) if message["role"] == "user"), default=-1)


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return item.keys() >= {"from", "value"} or ("role" in item and ("content" in item or "tool_calls" in item))


def _message(item: Any, origin: str) -> Message:
    message = _without_nulls(item) if isinstance(item, dict) else {}
    if "from" in message and "role" not in message:  # ShareGPT's names
        message = {"role": message.pop("from"), "content": message.pop("value", None)} | message
    name, calls = message.get("role"), message.get("tool_calls", [])
    content = message.get("content", "" if calls else None)
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not (isinstance(name, str) and isinstance(content, str)):
        raise UserError(f'{origin}: expected text, or messages of text like {{"role": "user", "content": "..."}}.')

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
    given = parsed(cell.strip()) if isinstance(cell, str) else cell
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise UserError(f'{origin}: a tool call must be like {{"name": ..., "arguments": ...}}, not {brief(call)}.')
        arguments = function.get("arguments", function.get("parameters", {}))
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = json.loads(arguments)
        labels = call if "function" in call else {"type": "function"} | {key: call[key] for key in call.keys() & {"id"}}
        calls.append(labels | {"function": {"name": function["name"], "arguments": arguments}})
    return calls


def _without_nulls(value: Any) -> Any:
    """Parquet gives every message the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
