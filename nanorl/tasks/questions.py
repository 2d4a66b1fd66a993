"""From problems as text to questions as one model's token ids.

A row that is too long is skipped, never cut: a cut would go through the template or lose the ending.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from nanorl.collect import Question
from nanorl.pretrained import Tokenizer
from nanorl.pretrained.tokenizer import Message, as_messages
from nanorl.support.console import UserError, warn
from nanorl.tasks.cells import strings_in
from nanorl.tasks.demonstrations import Imitation
from nanorl.tasks.messages import last_question
from nanorl.tasks.problems import Problem
from nanorl.tasks.survival import Survival
from nanorl.tools.toolbox import Toolbox


class NoRowLeft(UserError):
    """Every row was skipped."""


def encode(
    problems: Sequence[Problem],
    tokenizer: Tokenizer,
    *,
    raw: bool,
    limit: int,
    demonstration_limit: int = 0,
    toolbox: Toolbox | None = None,
    all_turns: bool = False,
) -> list[Question]:
    """Prompts to sample from, or with a `demonstration_limit`, examples for SFT."""
    raw = raw or all(problem.raw for problem in problems)
    if demonstration_limit:
        return _examples(problems, Imitation(tokenizer, toolbox, raw, all_turns), limit, demonstration_limit)
    if toolbox:
        problems = [_without_calls(problem) for problem in problems]
    questions = []
    skipped = defaultdict(list)
    for question in encode_prompts(problems, tokenizer, raw):
        fault = _prompt_fault(question, limit)
        if fault:
            skipped[fault].append(question.problem.place)
        else:
            questions.append(question)
    report_skipped(skipped, len(problems))
    return questions


def encode_prompts(problems: Sequence[Problem], tokenizer: Tokenizer, raw: bool) -> list[Question]:
    prompts = tokenizer.encode_prompts([(problem.prompt, raw or problem.raw) for problem in problems])
    survival = Survival(tokenizer, functools.partial(tokenizer.encode_prompt, raw=raw), raw)
    for problem in problems:
        survival.check(as_messages(problem.prompt), problem.place)
    survival.report(len(problems))
    return [Question(problem, prompt, []) for problem, prompt in zip(problems, prompts, strict=True)]


def _without_calls(problem: Problem) -> Problem:
    """A model that has tools makes the calls that led to the data's answer itself."""
    prompt = problem.prompt
    if isinstance(prompt, str) or not problem.conversation or last_question(prompt) < 0:
        return problem
    return replace(problem, prompt=prompt[: last_question(prompt) + 1])


def _prompt_fault(question: Question, limit: int) -> str | None:
    if not question.prompt:
        return "no prompt"
    return f"a prompt over {limit:,} tokens (--max-prompt-tokens)" if len(question.prompt) > limit else None


def _examples(problems: Sequence[Problem], imitation: Imitation, limit: int, completion_limit: int) -> list[Question]:
    def all_tokens(chat: list[Message]) -> list[int]:
        examples = imitation.examples(Problem("", conversation=chat))
        return [token for example in examples for token in example.prompt + example.demonstration]

    questions = []
    skipped = defaultdict(list)
    survival = Survival(imitation.tokenizer, all_tokens, imitation.raw)
    for problem in problems:
        examples = imitation.examples(problem)
        fault = _example_fault(problem, examples, limit, completion_limit)
        if fault:
            skipped[fault].append(problem.place)
            continue
        questions += examples
        if not problem.document:
            survival.check(problem.chat(), problem.place)
        for finding in _findings(problem, imitation):
            survival.note(finding, problem.place)
    report_skipped(skipped, len(problems))
    survival.report(len(problems))
    return questions


def _example_fault(problem: Problem, examples: list[Question], limit: int, completion_limit: int) -> str | None:
    if problem.labelled_bad:
        return "a label of false or 0, which marks a bad completion (if it is a class, give --label-column none)"
    if not examples and problem.conversation:
        return "no answer to imitate: each is marked as bad, or is a tool call that the model's prompts cannot show"
    if not examples:
        return "no completion or answer column to imitate"
    for example in examples:
        fault = _prompt_fault(example, limit)
        if fault:
            return fault
        if len(example.demonstration) > completion_limit:
            return f"a completion over {completion_limit:,} tokens (--max-new-tokens)"
    return None


def _findings(problem: Problem, imitation: Imitation) -> list[str]:
    findings = []
    if imitation.untrained_answers(problem):
        findings.append("only the last answer is trained, and earlier ones are context. --all-turns trains them all.")
    question = problem.prompt.strip() if isinstance(problem.prompt, str) else ""
    if problem.conversation and not any(question in text for text in strings_in(problem.conversation)):
        findings.append("the prompt column does not reach the model: SFT reads the conversation, which lacks it.")
    return findings


def report_skipped(skipped: dict[str, list[str]], rows: int) -> None:
    """`skipped` maps each reason to the origins of its rows."""
    if sum(map(len, skipped.values())) == rows:
        raise NoRowLeft(f"no row is left: each has {' or '.join(skipped)}. See {next(iter(skipped.values()))[0]}.")
    for reason, origins in skipped.items():
        listed = ", ".join(origins[:3]) + (", ..." if len(origins) > 3 else "")
        warn(f"skipped {len(origins):,} of {rows:,} rows, with {reason}: {listed}")
