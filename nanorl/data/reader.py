"""From rows to problems, once columns.py has said which column is which."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanorl.answers.check import gold_of
from nanorl.data import prompt_template
from nanorl.data.cells import Row, lookup, plain_name
from nanorl.data.columns import KNOWN, Columns, choose_columns, describe, is_labelled_bad, named_by_flags, with_context
from nanorl.data.escapes import check_backslashes
from nanorl.data.messages import after_prompt, history_in, holds_prompt, text_or_messages, tools_in
from nanorl.data.pair_layouts import OPENAI_COLUMNS, TIE_COLUMNS, from_openai, pair_of
from nanorl.data.problems import Problem
from nanorl.data.rows import read_rows
from nanorl.data.settings import TaskSettings
from nanorl.pretrained.chat import Message, Prompt, as_messages
from nanorl.support.console import UserError, brief, note, warn


def read_problems(path: Path, settings: TaskSettings | None = None) -> list[Problem]:
    settings = settings or TaskSettings()
    return as_problems(rows_of_file(path, settings), path.name, settings)


def rows_of_file(path: Path, settings: TaskSettings) -> list[Row]:
    named = [*named_by_flags(settings).values(), *prompt_template.fields_of(settings.prompt_template or "")]
    rows = list(read_rows(path, KNOWN, {plain_name(name) for name in named}, settings))
    if not rows:
        raise UserError(f"{path} has no rows.")
    return rows


def numbered(rows: Iterable[dict[str, Any]], name: str) -> list[Row]:
    """Rows from Python, which are then read exactly as a file's rows are. Messages call them `name`."""
    return [(f"{name} row {number}", row) for number, row in enumerate(rows, 1)]


def as_problems(rows: Sequence[Row], source: str, settings: TaskSettings, show: bool = False) -> list[Problem]:
    """All the rows are read by one choice of columns. With `show`, the user is told what it is."""
    converted = [(origin, from_openai(cells, origin)) for origin, cells in rows]
    columns = with_context(choose_columns(converted, source, settings), converted, source, settings)
    if show:
        used = [
            *(OPENAI_COLUMNS if converted[0][1] is not rows[0][1] else ()),
            *(TIE_COLUMNS if columns.chosen else ()),
        ]
        note(describe(columns, converted, source, settings, used))
    check_backslashes(converted, settings)
    problems = [_problem(cells, origin, columns) for origin, cells in converted]
    if columns.system or columns.tools or columns.history:
        problems = [_with_context(problem, columns, settings.raw) for problem in problems]
    if columns.chosen and not columns.prompt_is_conversation:
        _warn_of_unused_prompts(converted, problems, columns.prompt)
    return restyled_all(problems, settings)


def _with_context(problem: Problem, columns: Columns, raw: bool) -> Problem:
    cells, origin, prompt = problem.columns, problem.origin, problem.prompt
    system = lookup(cells, columns.system) or None
    if not isinstance(system, str | None):
        raise UserError(
            f"{origin}: a system message must be text, and not {brief(system)}. "
            "If the column is something else, give --system-column none."
        )
    history = history_in(lookup(cells, columns.history), origin)
    # Some files repeat in these columns what the prompt holds already.
    first = (history or as_messages(prompt))[0]
    if system and system in first["content"] and (raw or problem.raw or first["role"] == "system"):
        system = None
    earlier = iter(as_messages(prompt)[:-1])
    if all(message in earlier for message in history):  # in this order
        history = []
    tools = tools_in(lookup(cells, columns.tools), origin)
    return replace(problem, system=system, tools=tools or None, history=history or None)


def _warn_of_unused_prompts(rows: Sequence[Row], pairs: list[Problem], column: str | None) -> None:
    """Where the two answers come with a question of their own, that one counts."""
    places = []
    for (origin, cells), pair in zip(rows, pairs, strict=True):
        prompt = text_or_messages(lookup(cells, column), origin)
        if prompt and pair.pair and not holds_prompt(pair.chat(), prompt):
            places.append(origin)
    if places:
        warn(
            f"in {len(places):,} of {len(rows):,} rows, the column {column} does not reach the model: chosen and "
            f"rejected are whole conversations, which lack it. See {places[0]}."
        )


def _problem(cells: dict[str, Any], origin: str, columns: Columns) -> Problem:
    prompt = text_or_messages(lookup(cells, columns.prompt), origin)
    if isinstance(prompt, str) and lookup(cells, columns.input):
        prompt = f"{prompt}\n\n{lookup(cells, columns.input)}"
    for_rewards = {name: cell for name, cell in cells.items() if name != "prompt"}
    answer = _answer(lookup(cells, columns.answer))
    gold = gold_in(answer)
    if columns.chosen:
        return replace(pair_of(prompt, cells, origin, columns), answer=gold, columns=for_rewards)

    conversation = None
    if columns.conversation:
        conversation = text_or_messages(lookup(cells, columns.conversation), origin)
    if isinstance(prompt, list) and not columns.prompt_is("prompt"):  # there, a last answer is one to be continued
        prompt = _without_last_answer(prompt)
    if columns.prompt:
        _check_prompt(prompt, cells, origin, columns.prompt)

    completion = _completion(lookup(cells, columns.completion), origin) if columns.completion else answer
    if isinstance(completion, list):
        conversation = _joined(prompt or "", completion)
    elif columns.conversation and columns.conversation == columns.prompt:
        completion = conversation
    elif isinstance(conversation, list):
        conversation = after_prompt(prompt or "", conversation)
    problem = Problem(
        prompt or "",
        answer=gold,
        demonstration=_last_answer(completion) if isinstance(completion, list) else completion,
        columns=for_rewards,
        origin=origin,
        document=columns.are_documents and isinstance(prompt, str),
        conversation=conversation if isinstance(conversation, list) else None,
        is_whole_chat=bool(columns.conversation) or columns.completion == columns.prompt,
    )
    if is_labelled_bad(cells, columns.unclear_label):
        return replace(problem, unclear_label=columns.unclear_label)
    if is_labelled_bad(cells, columns.label):
        return replace(problem, demonstration=None, conversation=None, labelled_bad=True)
    return problem


def _without_last_answer(chat: list[Message]) -> list[Message]:
    return chat[: max((place for place, turn in enumerate(chat, 1) if turn["role"] != "assistant"), default=0)]


def _last_answer(chat: list[Message]) -> str | None:
    last = chat[-1]
    return last["content"] if last["role"] == "assistant" and not last.get("tool_calls") else None


def _check_prompt(prompt: Prompt | None, cells: dict[str, Any], origin: str, column: str) -> None:
    if prompt is None:
        raise UserError(
            f"{origin} has no prompt. Its filled columns are {[name for name in cells if cells[name] is not None]}, "
            f"and the file's prompts are in {column!r}. Fill that in, or name another with --prompt-column."
        )
    if not any(message["content"].strip() for message in as_messages(prompt)):
        raise UserError(f"{origin} has an empty prompt. Fill it in or remove the row.")


def _answer(cell: Any) -> str | None:
    """Only a user's reward can know what a list of several answers means."""
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    return None if isinstance(cell, list | dict | None) else str(cell)


def gold_in(cell: Any) -> str | None:
    answer = _answer(cell)
    return None if answer is None else gold_of(answer) or None


def _completion(cell: Any, origin: str) -> Prompt | None:
    """Of a list of several texts, we cannot know whether they are steps or alternatives. RL needs none of them."""
    if isinstance(cell, list) and not any(isinstance(item, dict) for item in cell):
        return _answer(cell)
    return text_or_messages(cell, origin)


def _joined(prompt: Prompt, completion: list[Message]) -> list[Message]:
    """The whole conversation."""
    if as_messages(prompt)[-1]["role"] == "user" and completion[0]["role"] in ("system", "user"):
        return after_prompt(prompt, completion)
    # The user has said where the completion starts, so all its answers are trained.
    return as_messages(prompt) + [{"weight": 1} | turn if turn["role"] == "assistant" else turn for turn in completion]


def restyled_all(problems: list[Problem], settings: TaskSettings) -> list[Problem]:
    if not (settings.prompt_template and problems):
        return [_restyled(problem, settings) for problem in problems]
    prompt_template.check(settings.prompt_template, problems[0].columns)
    changed = [_restyled(problem, settings) for problem in problems]
    before, after = len({problem.key for problem in problems}), len({problem.key for problem in changed})
    if after < before:
        warn(f"--prompt-template turns {before:,} different prompts into {after:,}. Add {{prompt}} for the question.")
    return changed


def restyled(problem: Problem, settings: TaskSettings) -> Problem:
    return restyled_all([problem], settings)[0]


def _restyled(problem: Problem, settings: TaskSettings) -> Problem:
    """With --prompt-template applied to its question, and with the columns that --reward-arg adds."""
    template = settings.prompt_template
    if not (template or settings.reward_arg):
        return problem
    values = {"gold": problem.answer} | problem.columns
    prompt, conversation = problem.prompt, problem.conversation
    if template:
        prompt = prompt_template.apply(template, prompt, values, problem.origin)
    if template and conversation:
        conversation = as_messages(prompt_template.apply(template, conversation, values, problem.origin))
    values["prompt"] = prompt_template.question_of(problem.prompt)
    added = {argument: lookup(values, name) for argument, name in settings.pairs("reward_arg").items()}
    columns = problem.columns | added
    return replace(problem, prompt=prompt, bare_prompt=problem.prompt, conversation=conversation, columns=columns)
