"""Which part of a rendered conversation is the assistant's last turn?

Render the conversation twice: as a prompt, and with the answer. The turn is what the second text adds to the first.
Only the templates of reasoning models, which treat <think> specially, need more than that.
"""

import re
from collections.abc import Callable
from typing import Any

Render = Callable[[list[dict[str, Any]], bool], str]  # (messages, whether an answer follows) -> text

_OPENING = re.compile(r"<think>\s*(</think>\s*)?\Z")  # what a prompt may write to start reasoning, or to skip it
_MARK = "\ufdd2"  # Unicode keeps this for a program's own use, so no real text holds it


def split_turn(render: Render, history: list[dict[str, Any]], answer: dict[str, Any]) -> tuple[str, str] | None:
    """The prompt and the turn. None if the template writes the history in another way once an answer follows it."""
    prompt = render(history, True)
    before_opening = _OPENING.sub("", prompt)
    whole = _with_reasoning(render, history, answer)
    if whole.startswith(prompt):
        return prompt, whole[len(prompt) :]
    if not whole.startswith(before_opening):
        return None
    # The prompt has an opening that the whole conversation lacks. The model will see it when it answers, so it
    # stays, unless it would then stand twice or never be closed.
    opening, turn = prompt[len(before_opening) :], whole[len(before_opening) :]
    fits = (opening + turn).count("<think>") == (opening + turn).count("</think>") == 1
    return (prompt if fits else before_opening), turn


def _with_reasoning(render: Render, history: list[dict[str, Any]], answer: dict[str, Any]) -> str:
    """The whole conversation. DeepSeek-R1's template takes every answer for a past one, and removes its reasoning.

    The model is meant to learn that reasoning, so we hide the closing tag from such a template.
    """

    def with_close(close: str) -> str:
        return render([*history, answer | {"content": answer["content"].replace("</think>", close)}], False)

    if "</think>" not in answer["content"] or _MARK in with_close(f"{_MARK}</think>"):
        return with_close("</think>")
    return with_close(f"</{_MARK}think>").replace(_MARK, "")
