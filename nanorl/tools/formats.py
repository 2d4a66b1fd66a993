"""Three ways to write a call and its reply.

template   the model's own chat template: a turn that holds calls ends, and a tool's message follows
tags       <tool_call>{"name": ..., "arguments": ...}</tool_call><tool_response>...</tool_response>, in one turn
inline     <<48/2=24>>, as in GSM8K, for one tool with one argument
"""

import functools
import json
import re
from dataclasses import replace
from typing import Any

from nanorl.pretrained import Chat
from nanorl.pretrained.chat import Message, offer_of, paragraphs, tagged
from nanorl.support.console import UserError
from nanorl.support.signatures import signature
from nanorl.tools import parsing
from nanorl.tools.functions import Call, Tools
from nanorl.tools.schemas import schema

Piece = tuple[list[int], bool]  # tokens, and whether the policy writes them


def _calls_of(message: Message) -> list[Call]:
    return [parsing.from_json(json.dumps(call.get("function", call))) for call in message.get("tool_calls", [])]


def as_tool_calls(calls: list[Call]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": {"name": call.name, "arguments": call.arguments or {}}} for call in calls]


class Tags:
    call, closer = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL), ">"
    before, after = "\n<tool_response>\n", "\n</tool_response>\n"
    shown_reply = re.compile(r"(?<=</tool_call>)(\s*<tool_response>.*?</tool_response>\n?)", re.DOTALL)

    def __init__(self, chat: Chat, tools: Tools) -> None:
        self.tools = tools
        self.chat = self._offering_tools(chat)
        self._closes = functools.cache(lambda token: self.closer in chat.decode([token], special=True))

    def _offering_tools(self, chat: Chat) -> Chat:
        """One that puts the tools into every prompt."""
        return replace(chat, system=paragraphs(chat.system, offer_of([schema(*tool) for tool in self.tools.items()])))

    def may_close(self, token: int) -> bool:
        """A quick test, since it is asked of every token."""
        return self._closes(token)

    def calls(self, turn: list[int]) -> list[Call]:
        """Those that the last token of this turn has just completed."""
        found = self.call.search(self.chat.decode(turn, special=True))
        return [self._read(found[1])] if found else []

    def _read(self, text: str) -> Call:
        return parsing.from_json(text)

    def _written(self, call: Call) -> str:
        return tagged({"name": call.name, "arguments": call.arguments})

    def reply(self, calls: list[Call]) -> list[int]:
        return self.chat.encode_part(self.before + calls[0].result + self.after)

    def pieces(self, prompt: Any, turns: list[Message]) -> list[Piece]:
        """A demonstration, cut where an episode would be, so that both are tokenized alike."""
        text = ""
        waiting: list[Call] = []
        for message in turns:
            if message["role"] == "tool" and waiting:
                text += self._written(waiting.pop(0)) + self.before + message["content"] + self.after
            else:
                text, waiting = text + message["content"], _calls_of(message)
        parts = self.shown_reply.split(text + "".join(map(self._written, waiting[:1])))
        pieces = [(self.chat.encode_part(part), number % 2 == 0) for number, part in enumerate(parts)]
        return pieces if waiting else [*pieces, (self.chat.stop_ids[:1], True)]  # after a call, the tool speaks


class Inline(Tags):
    call, closer = re.compile(r"<<([^<>=]*)="), "="
    before, after = "", ">>"
    shown_reply = re.compile(r"(?<==)([^<>=\n]*>>)")

    def _offering_tools(self, chat: Chat) -> Chat:
        """The prompts stay as they are: a model learns this form from SFT."""
        if len(self.tools) > 1 or not signature(*self.tools.values()).parameters:
            raise UserError("--tool-format inline is for one tool with one argument. Use tags.")
        return chat

    def _read(self, text: str) -> Call:
        ((name, function),) = self.tools.items()
        return Call(name, {next(iter(signature(function).parameters)): text})

    def _written(self, call: Call) -> str:
        return f"<<{next(iter((call.arguments or {}).values()), '')}="


class Template(Tags):
    _QUESTION: tuple[Message] = ({"role": "user", "content": "?"},)

    def _offering_tools(self, chat: Chat) -> Chat:
        return replace(chat, tools=[schema(*tool) for tool in self.tools.items()])

    def works(self) -> bool:
        """Whether the template shows the model its tools and their replies, and writes a call that we can read."""
        probe, question = Call("probe", {"x": 1}, "a result"), list(self._QUESTION)
        try:
            prompt = self.chat.encode_prompt(question)
            offered = prompt != replace(self.chat, tools=None).encode_prompt(question)
            asking = {"role": "assistant", "content": "", "tool_calls": as_tool_calls([probe])}
            _, written = self.chat.encode_turn(question, asking)
            if probe.name in self.chat.decode(written):
                readable = self.calls(written) == [probe._replace(result="")]
            else:  # those of SmolLM3 and LFM2 leave a call to the message's text, so we look for the tag that opens it
                has_token, offer = self.chat.backend.token_to_id, self.chat.decode(prompt, special=True)
                readable = any(has_token(opener) is not None or opener in offer for opener in parsing.OPENERS)
            return offered and readable and probe.result in self.chat.decode(self.reply([probe]))
        except UserError:
            return False

    def may_close(self, token: int) -> bool:
        return token in self.chat.stop_ids

    def calls(self, turn: list[int]) -> list[Call]:
        text = self.chat.decode(turn[:-1], special=True).rpartition("</think>")[2].strip()
        functions = [tool["function"] for tool in self.chat.tools or []]
        return parsing.calls_in(text, {each["name"]: each["parameters"]["properties"] for each in functions})

    def reply(self, calls: list[Call]) -> list[int]:
        """What the template puts between the end of the model's turn and the start of its next."""
        asked: list[Message] = [
            *self._QUESTION,
            {"role": "assistant", "content": "", "tool_calls": as_tool_calls([Call("f")])},
        ]
        told = [{"role": "tool", "name": call.name, "content": call.result} for call in calls]
        ends = len(self._stops(self.chat.encode_chat(asked, False)))
        ids = self.chat.encode_chat(asked + told, True)
        return ids[self._stops(ids)[ends - 1] + 1 :] if ends else []

    def _stops(self, ids: list[int]) -> list[int]:
        return [place for place, token in enumerate(ids) if token in self.chat.stop_ids]

    def pieces(self, prompt: Any, turns: list[Message]) -> list[Piece]:
        pieces: list[Piece] = []
        told: list[Call] = []
        for message in turns:
            if message["role"] == "tool":
                told.append(Call(message.get("name", ""), result=message["content"]))
                continue
            if re.search(r"<<[^<>=]*=[^<>=]*>>|<tool_response>", message["content"]):
                raise UserError(
                    "the data has tools' replies within its text. Give --tool-format inline or tags to mask them."
                )
            if told:
                pieces.append((self.reply(told), False))
                told = []
            pieces.append((self.chat.encode_turn(prompt, message)[1], True))
        return pieces


def choose_format(name: str, chat: Chat, tools: Tools) -> Tags:
    if (
        name in ("auto", "template")
        and chat.uses_template
        and Template(replace(chat, trust_template=True), tools).works()
    ):
        return Template(chat, tools)
    if name == "template":
        raise UserError(
            "--tool-format template: this model has no chat template with JSON tool calls, or with others that we "
            "can read. Use tags."
        )
    if name == "auto" and chat.uses_template and any("[TOOL_CALLS]" in source for source in chat.templates.values()):
        raise UserError(
            "--tools: this model writes its calls in Mistral's [TOOL_CALLS] format, which is not supported. "
            "Give --tool-format tags, and the prompt will ask it for <tool_call> tags."
        )
    is_inline = name == "inline" or (name == "auto" and list(tools) == ["calculator"])
    return Inline(chat, tools) if is_inline else Tags(chat, tools)
