"""From problems as text to questions as one model's token ids.

A row that is too long is skipped, never cut: a cut would go through the template or lose the ending.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from nanorl.collect import Question
from nanorl.data.messages import last_question
from nanorl.data.problems import Problem
from nanorl.pretrained import Tokenizer
from nanorl.pretrained.tokenizer import as_messages
from nanorl.support.console import UserError
from nanorl.tasks.demonstrations import Imitation
from nanorl.tasks.row_report import RowReport, naming
from nanorl.tasks.survival import Survival
from nanorl.tools.toolbox import Toolbox


def encode(
    problems: Sequence[Problem],
    tokenizer: Tokenizer,
    *,
    raw: bool,
    limit: int,
    demonstration_limit: int = 0,
    toolbox: Toolbox | None = None,
    all_turns: bool = False,
    name: str = "rows",
) -> list[Question]:
    """Prompts to sample from, or with a `demonstration_limit`, examples for SFT. Warnings call the rows `name`."""
    raw = raw or all(problem.raw for problem in problems)
    report = RowReport(len(problems), name)
    if demonstration_limit:
        imitation = Imitation(tokenizer, toolbox, raw, all_turns)
        questions = _examples(problems, imitation, limit, demonstration_limit, report)
    else:
        posed = [_without_calls(problem) for problem in problems] if toolbox else problems
        questions = _prompts(posed, tokenizer, raw, limit, report)
    report.finish()
    return questions


def _prompts(
    problems: Sequence[Problem], tokenizer: Tokenizer, raw: bool, limit: int, report: RowReport
) -> list[Question]:
    try:
        prompts = tokenizer.encode_prompts([(problem.prompt, raw or problem.raw) for problem in problems])
    except UserError:  # the template refuses one of them, so find out which
        for problem in problems:
            with naming(problem):
                tokenizer.encode_prompt(problem.prompt, raw or problem.raw)
        raise
    survival = Survival(tokenizer, functools.partial(tokenizer.encode_prompt, raw=raw), raw)
    questions = []
    for problem, prompt in zip(problems, prompts, strict=True):
        fault = _prompt_fault(prompt, limit)
        if fault:
            report.skip(problem, fault)
        else:
            report.note(problem, survival.findings(as_messages(problem.prompt)))
            questions.append(Question(problem, prompt, []))
    return questions


def _without_calls(problem: Problem) -> Problem:
    """A model that has tools makes the calls that led to the data's answer itself."""
    prompt = problem.prompt
    if isinstance(prompt, str) or not problem.conversation or last_question(prompt) < 0:
        return problem
    return replace(problem, prompt=prompt[: last_question(prompt) + 1])


def _prompt_fault(prompt: list[int], limit: int) -> str | None:
    if not prompt:
        return "no prompt"
    return f"a prompt over {limit:,} tokens (--max-prompt-tokens)" if len(prompt) > limit else None


def _examples(
    problems: Sequence[Problem], imitation: Imitation, limit: int, completion_limit: int, report: RowReport
) -> list[Question]:
    survival = Survival(imitation.tokenizer, imitation.all_tokens, imitation.raw)
    questions = []
    for problem in problems:
        with naming(problem):
            examples = imitation.examples(problem)
        fault = _example_fault(problem, examples, limit, completion_limit)
        if fault:
            report.skip(problem, fault)
            continue
        questions += examples
        if not problem.document:
            report.note(problem, imitation.findings(problem) + survival.findings(imitation.used_messages(problem)))
    return questions


def _example_fault(problem: Problem, examples: list[Question], limit: int, completion_limit: int) -> str | None:
    if problem.labelled_bad:
        return "a label such as false or 0, which marks a bad completion (if it is a class, give --label-column none)"
    if not examples and any(message["role"] == "assistant" for message in problem.chat()):
        return "no answer to imitate: each is marked as bad, or is a tool call that the model's prompts cannot show"
    if not examples:
        return "no completion to imitate (--completion-column names another column)"
    for example in examples:
        fault = _prompt_fault(example.prompt, limit)
        if fault:
            return fault
        if len(example.demonstration) > completion_limit:
            return f"a completion over {completion_limit:,} tokens (--max-new-tokens)"
    return None
