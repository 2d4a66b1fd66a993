"""From problems in text to one model's token ids: prompts to sample from, or examples for SFT.

A row that is too long is skipped, never cut: a cut would go through the template or lose the ending.
"""

from collections.abc import Sequence
from dataclasses import replace

from nanorl.data.messages import last_question
from nanorl.data.problems import Problem
from nanorl.pretrained import Chat
from nanorl.pretrained.chat import as_messages
from nanorl.support.console import UserError
from nanorl.tasks.demonstrations import Imitation, Posed
from nanorl.tasks.row_report import RowReport, naming
from nanorl.tasks.survival import Survival


def pose_prompts(
    problems: Sequence[Problem], chat: Chat, has_tools: bool, limit: float, report: RowReport
) -> list[Posed]:
    if has_tools:
        problems = [_without_calls(problem) for problem in problems]
    chats = {False: chat, True: replace(chat, raw=True)}  # by `problem.raw`
    try:
        prompts = {raw: iter(chats[raw].encode_prompts([p.prompt for p in problems if p.raw == raw])) for raw in chats}
    except UserError:  # the template refuses one of them, so find out which
        for problem in problems:
            with naming(problem):
                chats[problem.raw].encode_prompt(problem.prompt)
        raise
    survival = Survival(chat, chat.encode_prompt)
    rows = []
    for problem in problems:
        prompt = next(prompts[problem.raw])
        fault = _prompt_fault(prompt, limit)
        if fault:
            report.skip(problem, fault)
        else:
            report.note(problem, survival.findings(as_messages(problem.prompt)))
            rows.append(Posed(problem, prompt))
    return rows


def _without_calls(problem: Problem) -> Problem:
    """A model that has tools makes the calls that led to the data's answer itself."""
    prompt = problem.prompt
    if isinstance(prompt, str) or not problem.conversation or last_question(prompt) < 0:
        return problem
    return replace(problem, prompt=prompt[: last_question(prompt) + 1])


def _prompt_fault(prompt: list[int], limit: float) -> str | None:
    if not prompt:
        return "no prompt"
    return f"a prompt over {limit:,} tokens (--max-prompt-tokens)" if len(prompt) > limit else None


def pose_examples(
    problems: Sequence[Problem], imitation: Imitation, limit: float, completion_limit: int, report: RowReport
) -> list[Posed]:
    survival = Survival(imitation.chat, imitation.all_tokens)
    rows = []
    for problem in problems:
        with naming(problem):
            examples = imitation.examples(problem)
        fault = _example_fault(problem, examples, limit, completion_limit)
        if fault:
            report.skip(problem, fault)
            continue
        rows += examples
        if not problem.document:
            report.note(problem, imitation.findings(problem) + survival.findings(imitation.used_messages(problem)))
    return rows


def _example_fault(problem: Problem, examples: list[Posed], limit: float, completion_limit: float) -> str | None:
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
        if len(example.given[0].completion) > completion_limit:
            return f"a completion over {completion_limit:,} tokens (--max-new-tokens)"
    return None
