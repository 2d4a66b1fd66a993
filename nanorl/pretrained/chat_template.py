"""A model's chat templates: Jinja programs that turn a list of messages into the text that the model reads."""

import functools
import json
import re
from pathlib import Path
from typing import Any, Literal, NoReturn

import jinja2
import jinja2.sandbox

from nanorl.support.console import UserError


def read_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """By name: `default`, and sometimes `tool_use`. Template files win over tokenizer_config.json's `settings`."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    stored = settings.get("chat_template")
    if files:
        templates = {name: path.read_text(encoding="utf-8-sig") for name, path in files.items()}
    elif isinstance(stored, list):
        templates = {each["name"]: each["template"] for each in stored}
    else:
        templates = stored if isinstance(stored, dict) else {"default": stored or ""}
    return {name: source for name, source in templates.items() if source}


def fill(source: str, variables: dict[str, Any]) -> str:
    try:
        return _compiled(source).render(variables)
    except (jinja2.TemplateError, TypeError) as error:
        raise UserError(f"the model's chat template failed: {error}. Change the messages, or give --raw.") from None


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
    # A template is a stranger's code, so it runs in a sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = _raise_exception
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML
    # {% generation %} only labels the assistant's text for transformers, so it becomes a plain block.
    return environment.from_string(re.sub(r"({%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%})", r"\1with", source))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
