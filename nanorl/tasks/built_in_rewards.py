"""The rewards that --reward knows by name. Each has the shape that a user's own would."""

import re
from collections.abc import Callable
from typing import Any

from nanorl.answers.check import is_correct, is_marked


def answer(last_turn: list[str], gold: list[str | None], finished: list[bool]) -> list[float | None]:
    """1 for the gold answer. A completion that was cut off has not given one: "12" may have become "123"."""
    return [
        None if expected is None else float(ended and is_correct(text, expected))
        for text, expected, ended in zip(last_turn, gold, finished, strict=True)
    ]


def marked(last_turn: list[str], finished: list[bool]) -> list[float]:
    """1 for a finished completion that marks one answer, right or wrong."""
    return [float(ended and is_marked(text)) for text, ended in zip(last_turn, finished, strict=True)]


def length(completion_ids: list[list[int]], max_new_tokens: int) -> list[float]:
    """From 0 for no tokens to -1 at the limit."""
    return [-len(ids) / max_new_tokens for ids in completion_ids]


def repetition(last_turn: list[str]) -> list[float]:
    """Minus the share of runs of three words that have come before."""
    runs = [list(zip(words, words[1:], words[2:], strict=False)) for words in map(str.split, map(str.lower, last_turn))]
    return [len(set(each)) / len(each) - 1 if each else 0.0 for each in runs]


def retool(last_turn: list[str], gold: list[str | None], turns: list[int]) -> list[float | None]:
    """ReTool (Feng et al. 2025): 1 if the last box near the end is right. Else -1, and 0.1 more for each of 4 calls."""

    def right(text: str, expected: str) -> bool:
        boxes = re.findall(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}", text[-100:])
        return boxes[-1:] == [expected]

    return [
        None if expected is None else 1.0 if right(text, expected) else min(-0.6, -1 + 0.1 * (count - 1))
        for text, expected, count in zip(last_turn, gold, turns, strict=True)
    ]


def environment(envs: list[Any]) -> list[Any]:
    """The sum over a game's turns, or what a class of tools says in the end. --reward only changes its weight."""
    return [env.own_reward() for env in envs]


BUILT_IN: dict[str, Callable[..., Any]] = {
    "answer": answer,
    "format": marked,
    "length": length,
    "repetition": repetition,
    "retool": retool,
    "environment": environment,
}
