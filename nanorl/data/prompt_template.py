"""--prompt-template: a question that is written from the columns of its row."""

import re
from collections.abc import Collection
from typing import Any

from nanorl.data.cells import lookup, plain_name
from nanorl.data.messages import last_question
from nanorl.pretrained.chat import Prompt, as_messages
from nanorl.support.console import UserError, brief, warn

_DOUBLED_BRACE = r"\{\{|\}\}"
_LATEX = r"\\[a-zA-Z]+\{(?!\{)[^{}]*\}"  # \boxed{answer} is no field
_FIELD = r"\{([^\W\d][\w. ]*)\}"
_PARTS = re.compile(f"{_DOUBLED_BRACE}|{_LATEX}|{_FIELD}")


def fields_of(template: str) -> list[str]:
    return list(dict.fromkeys(part[1] for part in _PARTS.finditer(template) if part[1]))


def check(template: str, columns: Collection[str]) -> None:
    """Other tools write a field as {{ name }}, {} or {name[0]}. Here those are plain text."""
    if not fields_of(template):
        raise UserError(
            f"--prompt-template {brief(template)} has no field, so every prompt would be the same. "
            f"Write {{prompt}} for the question, or one of the columns {list(columns)} in single braces."
        )
    names = {"prompt", *map(plain_name, columns)}
    plain_text = _PARTS.sub(_without_fields, template)
    for braced in re.finditer(r"\{+\s*([\w-]+)[^{}]*\}+", plain_text):
        if plain_name(braced[1]) in names:
            field = braced[1].replace("-", "_")
            warn(f"--prompt-template: {braced[0]} stays as text. To fill in that column, write {{{field}}}.")


def _without_fields(part: re.Match[str]) -> str:
    return part[0] if part[0] in ("{{", "}}") else ""


def apply(template: str, prompt: Prompt, columns: dict[str, Any], origin: str) -> Prompt:
    """Of a conversation, the template replaces the last user message."""
    values = columns | {"prompt": question_of(prompt)}

    def fill(part: re.Match[str]) -> str:
        if not part[1]:
            return part[0][0] if part[0] in ("{{", "}}") else part[0]
        value = lookup(values, part[1])
        if value is None and plain_name(part[1]) in map(plain_name, columns.keys() - {"gold"}):
            return ""  # an empty cell. The reading of the file counts them.
        if value is None:
            raise UserError(
                f"--prompt-template has {part[0]}, which {origin or 'the task'} lacks. Its columns are "
                f"{[name for name in values if values[name] is not None]}. For a plain brace, write two."
            )
        return "\n".join(map(str, value)) if isinstance(value, list) else str(value)

    text = _PARTS.sub(fill, template)  # in one pass, so that braces in the data stay as they are
    if isinstance(prompt, str):
        return text
    chat, asked = list(prompt), last_question(prompt)
    chat[asked] = chat[asked] | {"content": text}
    return chat


def question_of(prompt: Prompt) -> str | None:
    chat = as_messages(prompt)
    return chat[last_question(chat)]["content"] or None
