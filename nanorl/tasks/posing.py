"""From problems in text to one model's token ids: prompts to sample from, or examples for SFT.

A row that is too long is skipped, never cut: a cut would go through the template or lose the ending.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from nanorl.data.messages import last_question
from nanorl.data.problems import Problem
from nanorl.pretrained import Chat
from nanorl.support.console import UserError
from nanorl.tasks.demonstrations import Imitation, Posed, findings
from nanorl.tasks.row_report import TOO_LONG, RowReport, naming
from nanorl.tasks.survival import Survival

_T = TypeVar("_T")
_ROWS_AT_ONCE = 512  # so that a bad row is reported before the whole file is encoded


@dataclass(frozen=True)
class Limits:
    """In tokens. A row is kept whole while it fits the context, unless the user has set a limit."""

    context: int
    room: int = 0  # what a prompt must leave free
    prompt: float = math.inf  # --max-prompt-tokens
    answer: float = math.inf  # --max-answer-tokens

    def fault(self, prompt: list[int], completion: Sequence[int] = ()) -> str | None:
        longest = min(self.prompt, self.context - self.room)
        if len(prompt) > longest and self.prompt < math.inf:
            return f"a prompt over {longest:,} tokens (--max-prompt-tokens)"
        needed = self.room if self.answer <= self.room else max(self.room, len(completion))
        if len(prompt) + needed <= self.context:
            return None
        return TOO_LONG if self.prompt == math.inf else f"more than the {self.context:,} tokens that the model reads"


def pose_prompts(
    problems: Sequence[Problem], chat: Chat, has_tools: bool, limits: Limits, report: RowReport
) -> list[Posed]:
    if has_tools:
        problems = [_without_calls(problem) for problem in problems]
    survival, rows = Survival(chat, lambda problem, _: _encoded([problem], chat)), []
    for _, alike in itertools.groupby(problems, key=lambda problem: (problem.system, problem.tools, problem.raw)):
        for row in _named_if_refused(list(alike), chat):
            fault = limits.fault(row.prompt) if row.prompt else "no prompt"
            if fault:
                report.skip(row.problem, fault)
                continue
            with naming(row.problem):
                report.note(row.problem, survival.check(row.problem, trained=[]))
            rows.append(row)
    return rows


def _encoded(alike: list[Problem], chat: Chat) -> list[Posed]:
    prompts = alike[0].own_chat(chat).encode_prompts([problem.after_history(problem.prompt) for problem in alike])
    return list(map(Posed, alike, prompts))


def _named_if_refused(alike: list[Problem], chat: Chat) -> list[Posed]:
    try:
        return _encoded(alike, chat)
    except UserError:  # the template refuses one of them, so find out which
        for problem in alike:
            with naming(problem):
                _encoded([problem], chat)
        raise


def _without_calls(problem: Problem) -> Problem:
    """A model that has tools makes the calls that led to the data's answer itself."""
    prompt = problem.prompt
    if isinstance(prompt, str) or not problem.conversation or last_question(prompt) < 0:
        return problem
    return replace(problem, prompt=prompt[: last_question(prompt) + 1])


def on_every_core(encode: Callable[[Problem], _T], problems: Sequence[Problem]) -> Iterator[_T]:
    """The tokenizer works outside Python's lock, so threads encode some rows while another row is being rendered."""

    def named(problem: Problem) -> _T:
        with naming(problem):
            return encode(problem)

    with ThreadPoolExecutor() as threads:
        for start in range(0, len(problems), _ROWS_AT_ONCE):
            yield from threads.map(named, problems[start : start + _ROWS_AT_ONCE])


def pose_examples(problems: Sequence[Problem], imitation: Imitation, limits: Limits, report: RowReport) -> list[Posed]:
    survival, rows = Survival(imitation.chat, imitation.examples), []

    def encoded(problem: Problem) -> tuple[list[Posed], list[str]]:
        trained = imitation.trained(problem)
        examples = imitation.examples(problem, trained)
        return examples, survival.check(problem, trained) + findings(problem, trained) if trained else []

    for problem, (examples, found) in zip(problems, on_every_core(encoded, problems), strict=True):
        fault = _example_fault(problem, examples, limits)
        if fault:
            report.skip(problem, fault)
        else:
            report.note(problem, found)
            rows += examples
    return rows


def _example_fault(problem: Problem, examples: list[Posed], limits: Limits) -> str | None:
    if problem.labelled_bad:
        return "a label such as false or 0, which marks a bad completion (if it is a class, give --label-column none)"
    if not examples and any(message["role"] == "assistant" for message in problem.chat()):
        return "no answer to imitate: each is marked as bad, or is a tool call that the model's prompts cannot show"
    if not examples:
        return "no completion to imitate (--completion-column names another column)"
    for example in examples:
        completion = example.given[0].completion
        if len(completion) > limits.answer:
            return f"a completion over {limits.answer:,} tokens (--max-answer-tokens)"
        fault = limits.fault(example.prompt, completion) if example.prompt else "no prompt"
        if fault:
            return fault
    return None
