"""The layouts that pairs of answers come in: with a prompt, as two whole texts or chats, and OpenAI's."""

import os
import re
from typing import Any

from nanorl.data.cells import lookup
from nanorl.data.columns import Columns
from nanorl.data.messages import after_prompt, text_or_messages
from nanorl.data.problems import Problem
from nanorl.pretrained.chat import Message, Prompt, as_answer
from nanorl.support.console import UserError

OPENAI_COLUMNS = ("subreddit", "title", "post", "summary", "reference")
TIE_COLUMNS = ("score_chosen", "score_rejected")


def from_openai(cells: dict[str, Any], origin: str) -> dict[str, Any]:
    """A post or a comparison of Stiennon et al., in the usual columns. Any other row stays as it is."""
    if "summaries" in cells and "info" in cells:
        return _comparison(cells, origin)
    if cells.keys() >= {"subreddit", "title", "post", "summary"} and "prompt" not in cells:
        if cells["post"] is None and "article" not in cells:
            raise UserError(f"{origin} has no post. Fill it in or remove the row.")
        return cells | {"prompt": _post_prompt(cells), "completion": cells["summary"] and f" {cells['summary']}"}
    return cells


def _post_prompt(post: dict[str, Any]) -> str:
    if post.get("post") is not None:
        return f"SUBREDDIT: r/{post['subreddit']}\n\nTITLE: {post['title']}\n\nPOST: {post['post']}\n\nTL;DR:"
    return f"TITLE: {post['title']}\n\nARTICLE: {post['article']}\n\nTL;DR:"


def _comparison(cells: dict[str, Any], origin: str) -> dict[str, Any]:
    """Without a choice, it is a tie."""
    try:
        first, second = cells["summaries"]
        prompt = _post_prompt(cells["info"])
        chosen, rejected = {0: (first, second), 1: (second, first)}.get(cells.get("choice", -1), (first, first))
        reference = next((each["text"] for each in (first, second) if each.get("policy") == "ref"), None)
        return {"prompt": prompt, "chosen": chosen["text"], "rejected": rejected["text"], "reference": reference}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{origin} is not a whole comparison, with a post and two summaries ({error!r}).") from None


def pair_of(prompt: Prompt | None, cells: dict[str, Any], origin: str, columns: Columns) -> Problem:
    chosen = text_or_messages(lookup(cells, columns.chosen), origin)
    rejected = text_or_messages(lookup(cells, columns.rejected), origin)
    if chosen is None or rejected is None:
        return Problem(prompt or "", origin=origin)  # it is skipped and counted later
    is_whole_text = prompt is None and isinstance(chosen, str) and isinstance(rejected, str)
    if is_whole_text:
        prompt = _shared_text(str(chosen), str(rejected))
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]

    sides = [_up_to_last_answer(side) for side in (chosen, rejected)]
    if not all(sides):
        raise UserError(f"{origin}: chosen and rejected must each hold an assistant's message.")
    start = _parting(*sides)
    if start is None or (prompt is None and not start):
        raise UserError(f"{origin}: chosen and rejected must be one conversation, up to an assistant's message.")
    before, good, bad = sides[0][:start], sides[0][start:], sides[1][start:]
    if before and columns.prompt_is_conversation:  # that is usually a copy of the chosen one
        prompt = None
    prompt = _whole_prompt(prompt, before, good)
    score, other_score = (cells.get(name) for name in TIE_COLUMNS)
    if score is not None and score == other_score:
        bad = good
    return Problem(
        prompt,
        demonstration=good[-1]["content"],
        rejected=bad[-1]["content"],
        origin=origin,
        raw=is_whole_text,
        pair=(good, bad),
    )


def _up_to_last_answer(side: Prompt) -> list[Message]:
    """What follows that, such as a tool's result, has nothing to train."""
    messages = [as_answer(side)] if isinstance(side, str) else side
    return messages[: max((place for place, turn in enumerate(messages, 1) if turn["role"] == "assistant"), default=0)]


def _parting(chosen: list[Message], rejected: list[Message]) -> int | None:
    """The last index at which both sides have an assistant's message, after the same messages."""
    start = None
    for index, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one["role"] == other["role"] == "assistant":
            start = index
        if one != other:
            break
    return start


def _whole_prompt(prompt: Prompt | None, before: list[Message], chosen: list[Message]) -> Prompt:
    """With the messages that stand `before` both answers. A prompt's messages may end with the chosen ones."""
    if isinstance(prompt, list) and prompt[-len(chosen) :] == chosen:
        prompt = prompt[: -len(chosen)]
    return after_prompt(prompt or "", before) if before else prompt or ""


def _shared_text(chosen: str, rejected: str) -> str:
    """The prompt that two texts leave implicit: up to their last shared "Assistant:", or their last whole word."""
    common = os.path.commonprefix([chosen, rejected])
    turns, marker, _ = common.rpartition("Assistant:")
    if marker:
        return turns + marker
    return common[: max((gap.start() for gap in re.finditer(r"\s+", common)), default=0)]
