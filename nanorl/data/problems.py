"""A problem, and the split of problems into those to train on and those held out."""

import json
import re
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from nanorl.pretrained.chat import Message, Prompt, as_answer, as_messages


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
    pair: tuple[Message, Message] | None = None  # the chosen answer and the rejected one
    labelled_bad: bool = False  # the row's label says not to imitate it, so it has no demonstration
    unclear_label: str | None = None  # a column in which the row has a 0 or the like: a class, or a bad completion
    row: dict[str, Any] | None = None  # all its cells, if they go to an environment

    def chat(self) -> list[Message]:
        """The conversation that SFT learns from. It is empty if there is nothing to imitate."""
        if self.conversation or self.demonstration is None:
            return self.conversation or []
        return [*as_messages(self.prompt), self.pair[0] if self.pair else as_answer(self.demonstration)]

    @property
    def key(self) -> str:
        """Problems with one key stay on one side of a split. A pair may have no prompt at all."""
        if self.row is not None:  # rows may share a prompt, and differ in what the environment hides
            return json.dumps(self.row, default=without_address, skipkeys=True)
        return json.dumps(self.prompt or self.demonstration)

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
