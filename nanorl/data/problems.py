"""A problem, and the split of problems into those to train on and those held out."""

import json
import re
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nanorl.pretrained.chat import Chat, Message, Prompt, as_answer, as_messages, paragraphs


@dataclass(frozen=True)
class Problem:
    prompt: Prompt
    answer: str | None = None  # the gold answer
    demonstration: str | None = None  # a whole good completion, for SFT
    columns: dict[str, Any] = field(default_factory=dict)  # the rest of its row, for reward functions
    origin: str = ""  # where it came from, such as "train.jsonl line 7"
    rejected: str | None = None  # a completion that was judged worse than the demonstration
    raw: bool = False  # the prompt was cut from a longer text, which is complete without a chat template
    document: bool = False  # the row is one text: RL takes it as a prompt, and SFT imitates it whole
    # Messages can hold more than the texts above, such as tool calls and reasoning. Where there are any, they count.
    conversation: list[Message] | None = None  # the prompt and the demonstration together
    is_whole_chat: bool = False  # the data gives the conversation alone, and does not say where a completion starts
    pair: tuple[list[Message], list[Message]] | None = None  # what follows the prompt: chosen, and rejected
    labelled_bad: bool = False  # the row's label says not to imitate it, so it has no demonstration
    unclear_label: str | None = None  # a column in which the row has a 0 or the like: a class, or a bad completion
    row: dict[str, Any] | None = None  # all its cells, if they go to an environment
    bare_prompt: Prompt = ""  # as it was before --prompt-template, if there is one
    eval_set: str = ""  # the name of its file, if several are scored apart
    # What the model reads before the prompt.
    system: str | None = None
    tools: list[dict[str, Any]] | None = None  # their schemas
    history: list[Message] | None = None  # earlier turns

    def own_chat(self, chat: Chat) -> Chat:
        """The run's `chat`, with this row's system message and tools."""
        if not (self.system or self.tools or self.raw):
            return chat
        names = [tool["function"]["name"] for tool in self.tools or []]
        tools = (self.tools or []) + [tool for tool in chat.tools or [] if tool["function"]["name"] not in names]
        return replace(chat, system=paragraphs(chat.system, self.system), tools=tools or None, raw=chat.raw or self.raw)

    def after_history(self, prompt: Prompt) -> Prompt:
        if not self.history:
            return prompt
        messages = as_messages(prompt)
        system = messages[:1] if messages[0]["role"] == "system" else []
        return system + self.history + messages[len(system) :]

    def chat(self) -> list[Message]:
        """The conversation that SFT learns from. It is empty if there is nothing to imitate."""
        if self.conversation:
            return as_messages(self.after_history(self.conversation))
        if self.demonstration is None:
            return []
        answers = self.pair[0] if self.pair else [as_answer(self.demonstration)]
        return as_messages(self.after_history(self.prompt)) + answers

    def swapped(self) -> "Problem":
        """The pair, with its rejected side as the demonstration."""
        pair = (self.pair[1], self.pair[0]) if self.pair else None
        return replace(self, demonstration=self.rejected, rejected=self.demonstration, pair=pair)

    @property
    def key(self) -> str:
        """Problems with one key stay on one side of a split. A pair may have no prompt at all."""
        if self.row is not None:  # rows may share a prompt, and differ in what the environment hides
            return json.dumps(self.row, default=without_address, skipkeys=True)
        before = [part for part in (self.system, self.tools, self.history) if part]
        return json.dumps([*before, self.prompt] if before else self.prompt or self.demonstration, default=str)

    @property
    def place(self) -> str:
        """How a message names this problem. A generated one has no origin."""
        return self.origin or f"the prompt {self.prompt!r:.80}"


FROM_A_SEED = Problem("", origin="the environment")  # without data, the seed alone makes each problem


@dataclass(frozen=True)
class Split:
    train: list[Problem]
    held_out: list[Problem]
    is_the_users: bool = False  # the user has said which are held out


def without_address(value: Any) -> str:
    """An object's default text holds its address, which is another one in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+>", ">", str(value))


def hold_out(problems: Sequence[Problem], keys: Sequence[str], held_out_keys: Collection[str]) -> Split:
    """Split by each problem's key, so that the problems of one key are all on one side.

    A saved run only resumes on the same split, so each caller's choice of keys must never change.
    """
    split = Split([], [])
    for problem, key in zip(problems, keys, strict=True):
        side = split.held_out if key in held_out_keys else split.train
        side.append(problem)
    return split


def tenth_by_hash(keys: Sequence[str]) -> set[str]:
    """The choice depends on each key alone, so every file and every stage of a recipe agrees on it."""
    return {key for key in keys if zlib.crc32(key.encode()) % 10 == 0}
