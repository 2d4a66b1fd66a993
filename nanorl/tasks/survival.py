"""Does every part of a conversation reach the model? A chat template may drop a role or a field.

To find out, we replace each text in the conversation by a numbered probe, encode that as we do the real one, and look
for the probes in the tokens. Most rows of a file give the same probes, so this is done only a few times.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nanorl.data.cells import strings_in
from nanorl.data.problems import Problem
from nanorl.pretrained import Chat
from nanorl.pretrained.chat import Message, as_messages
from nanorl.support.console import UserError
from nanorl.tasks.demonstrations import Posed

Encode = Callable[[Problem, list[int]], list[Posed]]  # a problem, and the indices of its trained messages -> its tokens

_REASONING = ("reasoning_content", "reasoning", "thinking")
_READ_BY_TEMPLATES = ("role", "content", "name", "tool_calls", "tool_call_id", *_REASONING)
_GIVE_RAW = "If the data has been through a chat template already, give --raw."
_TURN_MARKER = re.compile(
    r"<[|｜](?:im_start|start_header_id|user|assistant)[|｜]>|\[INST\]|<start_of_turn>", re.IGNORECASE
)


class Survival:
    def __init__(self, chat: Chat, encode: Encode) -> None:
        self._chat = chat
        self._encode = encode
        self._losses: dict[str, list[str]] = {}  # for each conversation of probes that we have tried
        self._end_of_a_prompt = ""  # what the template puts after a question
        if chat.uses_template:
            rendered = chat.decode(chat.encode_prompt(_probe(0)), special=True)
            self._end_of_a_prompt = rendered.rpartition(_probe(0))[2].strip()
        marks = [chat.special.pattern, _TURN_MARKER.pattern, "</?think>", re.escape(self._end_of_a_prompt) or "(?!)"]
        self._any_mark = re.compile("|".join(marks), re.IGNORECASE)
        self._of_plain_questions: dict[bool, list[str]] = {}  # by `problem.raw`

    def check(self, problem: Problem, trained: list[int]) -> list[str]:
        """Stop if the model would not read this row as it is written. What is only in doubt comes back as sentences."""
        has_more = trained or problem.system or problem.tools or problem.history or not isinstance(problem.prompt, str)
        if has_more or self._any_mark.search(str(problem.prompt)):
            return self._check(problem, trained)
        if problem.raw not in self._of_plain_questions:  # most rows are such, and they all fare alike
            self._of_plain_questions[problem.raw] = self._check(problem, trained)
        return self._of_plain_questions[problem.raw]

    def _check(self, problem: Problem, trained: list[int]) -> list[str]:
        asked = as_messages(problem.after_history(problem.prompt))
        messages = problem.chat()[: trained[-1] + 1] if trained else asked
        faults, ending = self._lost(problem, messages, len(asked), trained), self._end_of_a_prompt
        is_raw = self._chat.raw or problem.raw
        if len(ending) > 3 and not is_raw and any(each["content"].rstrip().endswith(ending) for each in messages):
            faults = [f"a message ends with {ending!r}, which the chat template adds again. {_GIVE_RAW}", *faults]
        if faults and not self._chat.trust_template:
            raise UserError(f"{faults[0]} To go on all the same, give --trust-template.")
        return faults + ([] if is_raw else self._template_text_in(messages))

    def _lost(self, problem: Problem, messages: list[Message], asked: int, trained: list[int]) -> list[str]:
        probes, parts = _with_probes(messages, trained)
        has_system = self._chat.system or problem.system or (problem.tools and not self._chat.trust_template)
        system = _add_probe("a system message", parts) if has_system else None  # it may have to list the tools
        key = json.dumps([probes, asked, trained, system, bool(problem.tools), problem.raw], default=str)
        if key not in self._losses:
            stand_in = replace(problem, prompt=probes[:asked], conversation=probes, system=system, history=None)
            rows = self._encode(stand_in, trained)
            ids = [token for row in rows for token in row.prompt + (row.given[0].completion if row.given else [])]
            text = self._chat.decode(ids, special=True)
            cause = "its chat template leaves it out" if self._chat.uses_template else "that needs a chat template"
            lost = [part for number, part in enumerate(parts) if _probe(number) not in text]
            self._losses[key] = [f"{part} does not reach the model: {cause}." for part in lost]
        return self._losses[key]

    def _template_text_in(self, messages: list[Message]) -> list[str]:
        spelled = [token for text in strings_in(messages) for token in self._chat.framing_in(text)]
        markers = [marker for message in messages for marker in _TURN_MARKER.findall(message["content"])]
        if spelled:
            return [f"a message spells out the special token {spelled[0]}, which stays plain text. {_GIVE_RAW}"]
        if markers and self._chat.uses_template:
            return [f"a message holds {markers[0]}, with which a chat template starts a turn. {_GIVE_RAW}"]
        return []


def _probe(number: int) -> str:
    return f"70707{number}80808"  # digits, which every tokenizer keeps


def _with_probes(chat: list[Message], trained: list[int]) -> tuple[list[Message], list[str]]:
    """The conversation with probes for its texts, and for each probe what it stands for.

    Only a trained message's reasoning gets one, since templates drop that of earlier turns on purpose.
    """
    parts: list[str] = []
    probes = []
    for index, message in enumerate(chat):
        whose = f"{'an' if message['role'] == 'assistant' else 'a'} {message['role']} message"
        copy: Message = message | {"content": _probed_content(message["content"], whose, parts, index in trained)}
        if "tool_calls" in message:
            copy["tool_calls"] = [_probed_call(call, _add_probe("a tool call", parts)) for call in copy["tool_calls"]]
        for field in filter(message.get, _REASONING):
            is_trained = index in trained and isinstance(message[field], str) and message[field].strip()
            copy[field] = _add_probe(f"the {field} of {whose}", parts) if is_trained else ""
        probes.append({field: copy[field] for field in _READ_BY_TEMPLATES if field in copy})
    return probes, parts


def _add_probe(part: str, parts: list[str]) -> str:
    parts.append(part)
    return _probe(len(parts) - 1)


def _probed_content(content: str, whose: str, parts: list[str], is_trained: bool) -> str:
    """Reasoning gets its own probe, and its tags stay, since templates look for them."""
    pieces = re.split(r"(</?think>)", content)  # the odd pieces are the tags
    for index in range(0, len(pieces), 2):
        is_reasoning = "</think>" in pieces[index:]
        if is_reasoning and not is_trained:
            pieces[index] = ""
        elif pieces[index].strip():
            pieces[index] = _add_probe(f"the reasoning in {whose}" if is_reasoning else whose, parts)
    return "".join(pieces)


def _probed_call(call: dict[str, Any], probe: str) -> dict[str, Any]:
    return call | {"function": {"name": probe, "arguments": {"text": probe}}}
