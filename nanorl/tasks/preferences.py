"""Pairs of answers, one preferred: the layouts that they come in, and their token ids."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from nanorl.collect import Question
from nanorl.pretrained import Tokenizer
from nanorl.support.console import UserError, warn
from nanorl.tasks.problems import Problem
from nanorl.tasks.questions import report_skipped
from nanorl.tasks.reward_model import shared_length


def post_prompt(post: dict[str, Any]) -> str:
    if post.get("post") is not None:
        return f"SUBREDDIT: r/{post['subreddit']}\n\nTITLE: {post['title']}\n\nPOST: {post['post']}\n\nTL;DR:"
    return f"TITLE: {post['title']}\n\nARTICLE: {post['article']}\n\nTL;DR:"


def from_openai(row: dict[str, Any], origin: str) -> dict[str, Any]:
    """A row of Stiennon et al.'s comparisons, as prompt, chosen and rejected. Without a choice, it is a tie."""
    try:
        post, (first, second) = row["info"], row["summaries"]
        prompt = post_prompt(post)
        chosen, rejected = {0: (first, second), 1: (second, first)}.get(row.get("choice", -1), (first, first))
        reference = next((each["text"] for each in (first, second) if each.get("policy") == "ref"), None)
        return {"prompt": prompt, "chosen": chosen["text"], "rejected": rejected["text"], "reference": reference}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{origin} is not a whole comparison, with a post and two summaries ({error!r}).") from None


def shared_text(chosen: str, rejected: str) -> str:
    """The prompt that two texts leave implicit: up to their last shared "Assistant:", or their last whole word."""
    common = os.path.commonprefix([chosen, rejected])
    turns, marker, _ = common.rpartition("Assistant:")
    return turns + marker if marker else common[: max((gap.start() for gap in re.finditer(r"\s+", common)), default=0)]


def encode_pairs(
    problems: Sequence[Problem],
    tokenizer: Tokenizer,
    *,
    raw: bool,
    limit: int,
    completion_limit: int,
    for_policy: bool = False,
) -> list[Question]:
    """Each pair as the tokens that its texts share, and the rest of each. A long answer loses its end.

    A policy gives no log-prob to a text's first token, so `for_policy` the two texts must share at least that one.
    """
    questions, skipped, cut = [], defaultdict(list), 0

    def shortened(text: str) -> str:  # as text, so that the stop token or the template still ends it, as in RL
        ids = tokenizer.encode(text)
        return text if len(ids) <= completion_limit else tokenizer.decode(ids[:completion_limit])

    for problem in problems:
        prompt = len(tokenizer.encode_prompt(problem.prompt, raw))
        whole = [problem.demonstration or "", problem.rejected or ""]
        texts = [shortened(text) for text in whole]
        chosen, rejected = (tokenizer.encode_dialogue(problem.prompt, text, raw) for text in texts)
        faults = {
            "no chosen and rejected answers": problem.rejected is None,
            "a tie": problem.demonstration == problem.rejected,
            "no prompt, unlike the other rows": not (raw or problem.prompt),
            f"a prompt over {limit:,} tokens (--max-prompt-tokens)": prompt > limit,
            f"answers that are identical once cut to {completion_limit:,} tokens (--max-new-tokens)": chosen
            == rejected,
            "no prompt for the answers to follow": for_policy and not shared_length([chosen, rejected]),
        }
        if fault := next((fault for fault, found in faults.items() if found), None):
            skipped[fault].append(problem.origin)
            continue
        shared = shared_length([chosen, rejected])
        questions.append(Question(problem, chosen[:shared], chosen[shared:], rejected[shared:]))
        cut += texts != whole
    report_skipped(skipped, len(problems))
    if cut:
        warn(
            f"{cut:,} of {len(questions):,} pairs have an answer cut to {completion_limit:,} tokens (--max-new-tokens)."
        )
    return questions
