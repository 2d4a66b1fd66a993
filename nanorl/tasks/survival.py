"""Does every part of a conversation reach the model? A chat template may drop a role, a field or old reasoning.

To find out, we replace each text in the conversation by a numbered probe, encode that as we do the real one, and look
for the probes in the tokens. Most rows of a file give the same probes, so this is done only a few times.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from nanorl.data.cells import strings_in
from nanorl.pretrained import Chat
from nanorl.pretrained.chat import Message, map_strings

Encode = Callable[[list[Message]], list[int]]  # a conversation -> all the tokens that the model gets of it

_NOT_TEXT = ("role", "name", "type", "id", "tool_call_id")
_TURN_MARKER = re.compile(
    r"<[|｜](?:im_start|start_header_id|user|assistant)[|｜]>|\[INST\]|<start_of_turn>", re.IGNORECASE
)


class Survival:
    def __init__(self, tokenizer: Chat, encode: Encode) -> None:
        self._tokenizer = tokenizer
        self._encode = encode
        self._uses_template = tokenizer.uses_template
        self._losses: dict[str, list[str]] = {}  # for each conversation of probes that we have tried
        self._end_of_a_prompt = ""  # what the template puts after a question
        if self._uses_template:
            rendered = tokenizer.decode(tokenizer.encode_prompt(_probe(0)), special=True)
            self._end_of_a_prompt = rendered.rpartition(_probe(0))[2].strip()

    def findings(self, chat: list[Message]) -> list[str]:
        """A sentence for each way in which the model would not read this conversation as it is written."""
        probes, parts = _with_probes(chat)
        key = json.dumps(probes, default=str)
        if key not in self._losses:
            self._losses[key] = self._losses_of(probes, parts)
        return self._losses[key] + (self._template_text_in(chat) if self._uses_template else [])

    def _losses_of(self, probes: list[Message], parts: list[str]) -> list[str]:
        tokenizer = self._tokenizer
        text = tokenizer.decode(self._encode(probes), special=True)
        lost = [part for number, part in enumerate(parts) if _probe(number) not in text]
        if self._uses_template and tokenizer.system:
            system = tokenizer.decode(tokenizer.encode(tokenizer.system))
            lost += [] if system.strip() in text else ["the system prompt"]
        cause = "its chat template leaves it out" if self._uses_template else "that needs a chat template"
        return [f"{part} does not reach the model: {cause}." for part in lost]

    def _template_text_in(self, chat: list[Message]) -> list[str]:
        spelled = [token for text in strings_in(chat) for token in self._tokenizer.special_tokens_in(text)]
        markers = [marker for message in chat for marker in _TURN_MARKER.findall(message["content"])]
        ending = self._end_of_a_prompt
        if spelled:
            found = f"a message spells out the special token {spelled[0]}, which stays plain text"
        elif len(ending) > 3 and any(message["content"].rstrip().endswith(ending) for message in chat):
            found = f"a message ends with {ending!r}, which the chat template adds again"
        elif markers:
            found = f"a message holds {markers[0]}, with which a chat template starts a turn"
        else:
            return []
        return [f"{found}. If the data has been through a chat template already, give --raw."]


def _probe(number: int) -> str:
    return f"70707{number}80808"  # digits, which every tokenizer keeps


def _with_probes(chat: list[Message]) -> tuple[list[Message], list[str]]:
    """The conversation with probes for its texts, and for each probe what it stands for."""
    parts: list[str] = []
    probes = []
    for message in chat:
        whose = f"{'an' if message['role'] == 'assistant' else 'a'} {message['role']} message"
        copy: Message = {}
        for field, value in message.items():
            if field == "content":
                copy[field] = _probed_content(value, whose, parts)
            elif field == "tool_calls":
                copy[field] = [_probed_call(call, _add_probe("a tool call", parts)) for call in value]
            elif field not in _NOT_TEXT and any(text.strip() for text in strings_in(value)):
                copy[field] = _probed_value(value, _add_probe(f"the {field} of {whose}", parts))
            else:
                copy[field] = value
        probes.append(copy)
    return probes, parts


def _add_probe(part: str, parts: list[str]) -> str:
    parts.append(part)
    return _probe(len(parts) - 1)


def _probed_content(content: str, whose: str, parts: list[str]) -> str:
    """Reasoning gets its own probe, and its tags stay, since templates look for them."""
    pieces = re.split(r"(</?think>)", content)  # the odd pieces are the tags
    for index in range(0, len(pieces), 2):
        if pieces[index].strip():
            is_reasoning = "</think>" in pieces[index:]
            pieces[index] = _add_probe(f"the reasoning in {whose}" if is_reasoning else whose, parts)
    return "".join(pieces)


def _probed_call(call: dict[str, Any], probe: str) -> dict[str, Any]:
    return call | {"function": {"name": probe, "arguments": {"text": probe}}}


def _probed_value(value: Any, probe: str) -> Any:
    return map_strings(value, lambda _: probe)
