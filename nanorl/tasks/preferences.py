"""Pairs of answers, one preferred: the layouts that they come in, and their token ids."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from nanorl.console import UserError
from nanorl.pretrained import Tokenizer
from nanorl.tasks.environment import Question, report_skipped
from nanorl.tasks.problems import Problem
from nanorl.tasks.reward_model import shared_length


def from_openai(row: dict[str, Any], origin: str) -> dict[str, Any]:
    """A row of Stiennon et al.'s comparisons, as prompt, chosen and rejected. Without a choice, it is a tie."""
    try:
        post, (first, second) = row["info"], row["summaries"]
        if "post" in post:
            prompt = f"SUBREDDIT: r/{post['subreddit']}\n\nTITLE: {post['title']}\n\nPOST: {post['post']}\n\nTL;DR:"
        else:
            prompt = f"TITLE: {post['title']}\n\nARTICLE: {post['article']}\n\nTL;DR:"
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
    problems: Sequence[Problem], tokenizer: Tokenizer, *, raw: bool, limit: int, completion_limit: int
) -> list[Question]:
    """Each pair as the tokens that its texts share, and the rest of each. A long answer loses its end."""
    questions, skipped = [], defaultdict(list)
    for problem in problems:
        prompt = len(tokenizer.encode_prompt(problem.prompt, raw))
        chosen, rejected = (
            tokenizer.encode_dialogue(problem.prompt, text or "", raw)[: prompt + completion_limit]
            for text in (problem.demonstration, problem.rejected)
        )
        faults = {
            "no chosen and rejected answers": problem.rejected is None,
            "a tie": problem.demonstration == problem.rejected,
            f"a prompt over {limit:,} tokens (--max-prompt-tokens)": prompt > limit,
            f"answers that are identical once cut to {completion_limit:,} tokens (--max-new-tokens)": chosen
            == rejected,
        }
        if fault := next((fault for fault, found in faults.items() if found), None):
            skipped[fault].append(problem.origin)
            continue
        shared = shared_length([chosen, rejected])
        questions.append(Question(problem, chosen[:shared], chosen[shared:], rejected[shared:]))
    report_skipped(skipped, len(problems))
    return questions
