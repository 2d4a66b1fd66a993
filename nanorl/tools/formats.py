"""Three ways to write a call and its reply.

template   the model's own chat template: a turn that holds calls ends, and a tool's message follows
tags       <tool_call>{"name": ..., "arguments": ...}</tool_call><tool_response>...</tool_response>, in one turn
inline     <<48/2=24>>, as in GSM8K, for one tool with one argument
"""

import functools
import inspect
import json
import re
from dataclasses import replace
from typing import Any

from nanorl.pretrained import Chat
from nanorl.pretrained.chat import CALL_SHAPE, Message, offer_of, paragraphs, tagged
from nanorl.support.console import UserError
from nanorl.tools.functions import Call, Tools, failure
from nanorl.tools.schemas import schema

Piece = tuple[list[int], bool]  # tokens, and whether the policy writes them
_BARE = re.compile(r'"name"\s*:\s*"[^"]*"\s*,\s*"(parameters|arguments)"')


def _from_json(text: str) -> Call:
    try:
        call = json.loads(text, strict=False)  # models leave real newlines in code
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(call["name"], str) and isinstance(arguments, dict):
            return Call(call["name"], arguments)
    except (ValueError, RecursionError, AttributeError, KeyError):
        pass
    return failure(Call(), f"a call must be whole JSON, like {CALL_SHAPE}")


def _calls_of(message: Message) -> list[Call]:
    return [_from_json(json.dumps(call.get("function", call))) for call in message.get("tool_calls", [])]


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
        return _from_json(text)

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
        if len(self.tools) > 1 or not inspect.signature(*self.tools.values()).parameters:
            raise UserError("--tool-format inline is for one tool with one argument. Use tags.")
        return chat

    def _read(self, text: str) -> Call:
        ((name, function),) = self.tools.items()
        return Call(name, {next(iter(inspect.signature(function).parameters)): text})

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
            offered = self.chat.encode_prompt(question) != replace(self.chat, tools=None).encode_prompt(question)
            asking = {"role": "assistant", "content": "", "tool_calls": as_tool_calls([probe])}
            _, written = self.chat.encode_turn(question, asking)
            readable = bool(written) and self.calls(written) == [probe._replace(result="")]
            return offered and readable and probe.result in self.chat.decode(self.reply([probe]))
        except UserError:
            return False

    def may_close(self, token: int) -> bool:
        return token in self.chat.stop_ids

    def calls(self, turn: list[int]) -> list[Call]:
        text = self.chat.decode(turn[:-1], special=True).rpartition("</think>")[2].strip()
        if (bare := text.removeprefix("<|python_tag|>")).startswith("{") and _BARE.search(bare):  # Llama 3 has no tags
            return [_from_json(bare)]
        return [_from_json(call.partition("</tool_call>")[0]) for call in text.split("<tool_call>")[1:]]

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
        raise UserError("--tool-format template: this model has no chat template with JSON tool calls. Use tags.")
    is_inline = name == "inline" or (name == "auto" and list(tools) == ["calculator"])
    return Inline(chat, tools) if is_inline else Tags(chat, tools)
