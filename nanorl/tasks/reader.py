"""From a file's rows to problems: the layouts of TRL, verl and GSM8K, and the usual column names."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanorl.pretrained.tokenizer import as_messages
from nanorl.support.console import UserError, warn
from nanorl.tasks.answers import gold_of
from nanorl.tasks.preferences import from_openai, post_prompt, shared_text
from nanorl.tasks.problems import Problem
from nanorl.tasks.rows import read_rows
from nanorl.tasks.settings import TaskSettings

# In each list, the first column that a row has filled in counts.
_PROMPT = ("prompt", "question", "problem", "query", "instruction", "messages", "conversations", "input", "text")
_ANSWER = ("reward_model.ground_truth", "answer", "final_answer", "ground_truth", "target", "solution")
_DEMONSTRATION = ("completion", "response", "output", "reference_responses", "solution", "extra_info.answer")
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_FIELD = re.compile(r"\{\{|\}\}|\\[a-zA-Z]+\{(?!\{)[^{}]*\}|\{([^\W\d][\w. ]*)\}")  # \boxed{answer} is no field


def read_problems(path: Path, settings: TaskSettings | None = None) -> list[Problem]:
    settings = settings or TaskSettings()
    named = [name.lower() for name in _named_columns(settings).values()]
    known = {*_PROMPT, *_ANSWER, *_DEMONSTRATION, "chosen", "summaries", *named}
    rows = list(read_rows(path, known))
    if not rows:
        raise UserError(f"{path} has no rows.")
    return _problems(rows, path.name, settings)


def problems_of(rows: Iterable[dict[str, Any]], name: str, settings: TaskSettings) -> list[Problem]:
    """Rows from Python are read exactly as a file's rows are. Messages call them `name`."""
    return _problems([(f"{name} row {number}", row) for number, row in enumerate(rows, 1)], name, settings)


def _named_columns(settings: TaskSettings) -> dict[str, str]:
    roles = {"prompt": settings.prompt_column, "answer": settings.answer_column}
    roles["completion"] = settings.completion_column
    return {role: column for role, column in roles.items() if column}


def _problems(rows: list[tuple[str, dict[str, Any]]], source: str, settings: TaskSettings) -> list[Problem]:
    """`rows` holds each row's origin and its columns."""
    first_row = rows[0][1]
    for role, name in _named_columns(settings).items():
        if all(lookup(row, name) is None for _, row in rows):
            raise UserError(f"--{role}-column {name}: {source} has nothing there. Its columns are {list(first_row)}.")
    unused = [name for name in ("context", "system") if lookup(first_row, name) and name != settings.prompt_column]
    if unused and not (settings.prompt_template or settings.system_prompt):
        warn(f"the model will not see the column {unused[0]} of {source}. To show it, give --prompt-template.")
    return [_problem(row, origin, settings) for origin, row in rows]


def lookup(row: Any, name: str) -> Any:
    """A column, whatever its case and the spaces around it. a.b is b inside a."""
    if not isinstance(row, dict):
        return None
    found = row[name] if name in row else next((row[k] for k in row if k.strip().lower() == name.lower()), None)
    if found is None and "." in name:
        outer, _, inner = name.partition(".")
        return lookup(_parsed(lookup(row, outer)), inner)
    return found


def _parsed(cell: Any) -> Any:
    """A table holds messages and objects as text: as JSON, or as pandas prints them."""
    if isinstance(cell, str) and re.match(r"""\[?\s*\{\s*["']\w+["']\s*:""", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def _problem(row: dict[str, Any], origin: str, settings: TaskSettings) -> Problem:
    if "summaries" in row and "info" in row:
        row = from_openai(row, origin)
    elif row.keys() >= {"subreddit", "title", "post", "summary"} and "prompt" not in row:  # OpenAI's posts
        row = row | {"prompt": post_prompt(row), "completion": row["summary"] and f" {row['summary']}"}
    filled = {name.strip().lower().replace(" ", "_"): value for name, value in row.items() if value is not None}

    def column(given: str | None, usual: tuple[str, ...]) -> tuple[str, Any]:
        if given:
            return given, lookup(row, given)
        for name in usual:
            nested = "." in name and name.partition(".")[0] in filled
            if (value := lookup(row, name) if nested else filled.get(name)) is not None:
                return name, value
        return "", None

    source, prompt = column(settings.prompt_column, _PROMPT)
    prompt = _as_chat(prompt)
    if source == "instruction" and isinstance(prompt, str) and filled.get("input"):  # Alpaca
        prompt = f"{prompt}\n\n{filled['input']}"
    if "chosen" in filled and "rejected" in filled:
        chosen, rejected = (_as_chat(filled[name]) for name in ("chosen", "rejected"))
        # Beside answers that are conversations, `messages` is usually a copy of the chosen one.
        copy = source in ("messages", "conversations") and not isinstance(chosen, str)
        return restyled(_pair(None if copy else prompt, chosen, rejected, row, origin), settings)
    if prompt is None and not settings.prompt_template:
        raise UserError(
            f"{origin} has no prompt. Its filled columns are {[name for name in row if row[name] is not None]}. "
            "Fill it in, or name its column with --prompt-column."
        )
    answer, demonstration = (
        column(settings.answer_column, _ANSWER)[1],
        column(settings.completion_column, _DEMONSTRATION)[1],
    )
    last = None
    if not isinstance(prompt, str | None):
        prompt = _messages(prompt, origin)
        if prompt[-1]["role"] == "assistant" and source != "prompt":  # in a prompt, it is an answer to be continued
            last = prompt.pop()
    if (
        prompt is not None
        and not (prompt if isinstance(prompt, str) else "".join(m["content"] for m in prompt)).strip()
    ):
        raise UserError(f"{origin} has an empty prompt. Fill it in or remove the row.")
    if isinstance(demonstration := _as_chat(demonstration), list):
        *before, last = _messages(demonstration, origin)  # calls and their replies, which --tools moves back
        if before:
            prompt = [*(prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]), *before]
    if last:
        demonstration = None if last.get("tool_calls") else last["content"]
    answer = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
    answer = None if isinstance(answer, list | dict) else answer  # only a user's reward can know what it means
    demonstration = answer if demonstration is None else demonstration
    if str(filled.get("label")).lower() in (
        ("false", "0") if "completion" in filled else ()
    ):  # TRL's unpaired preferences: this one was judged bad
        demonstration = last = None
    problem = Problem(
        prompt or "",
        None if answer is None else gold_of(str(answer)) or None,
        None if demonstration is None else str(demonstration),
        {name: value for name, value in row.items() if name != "prompt"},
        origin,
        document=source == "text" and demonstration is None,
        last_message=last,
    )
    return restyled(problem, settings)


def _as_chat(value: Any) -> Any:
    """Messages that were saved as text become messages again. A prompt that is some other JSON stays text."""
    parsed = _parsed(value)
    is_chat = isinstance(parsed, list) and all(isinstance(m, dict) and m.keys() & {"role", "from"} for m in parsed)
    return parsed if is_chat else str(value) if isinstance(value, int | float) else value


def restyled(problem: Problem, settings: TaskSettings) -> Problem:
    """With --prompt-template applied to its question, and with the columns that --reward-arg adds."""
    if not (settings.prompt_template or settings.reward_arg):
        return problem
    prompt = problem.prompt
    chat = as_messages(prompt)
    asked = max((i for i, message in enumerate(chat) if message["role"] == "user"), default=len(chat) - 1)
    values = {"gold": problem.answer} | problem.columns | {"prompt": chat[asked]["content"] or None}

    def fill(field: re.Match[str]) -> str:  # one pass, so that braces in the data stay as they are
        if not field[1]:
            return field[0][0] if field[0] in ("{{", "}}") else field[0]
        if (value := lookup(values, field[1])) is None:
            raise UserError(
                f"--prompt-template has {field[0]}, which {problem.origin or 'the task'} lacks. Its columns are "
                f"{[name for name in values if values[name] is not None]}. For a plain brace, write two."
            )
        return "\n".join(map(str, value)) if isinstance(value, list) else str(value)

    if settings.prompt_template:
        text = _FIELD.sub(fill, settings.prompt_template)
        prompt = (
            text if isinstance(prompt, str) else [*chat[:asked], chat[asked] | {"content": text}, *chat[asked + 1 :]]
        )
    added = {argument: lookup(values, name) for argument, name in settings.pairs("reward_arg").items()}
    return replace(problem, prompt=prompt, columns=problem.columns | added)


def _pair(prompt: Any, chosen: Any, rejected: Any, row: dict[str, Any], origin: str) -> Problem:
    implicit = prompt is None and isinstance(chosen, str)
    if prompt is not None and not isinstance(prompt, str):
        prompt = _messages(prompt, origin)
        prompt = prompt[:-1] if prompt[-1] == {"role": "assistant", "content": chosen} else prompt
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        (*before, chosen), (*before_rejected, rejected) = _messages(chosen, origin), _messages(rejected, origin)
        if before != before_rejected or not (before or prompt):
            raise UserError(f"{origin}: chosen and rejected must be one conversation, up to their last messages.")
        # Earlier messages in the answers are the whole prompt, unless the prompt's own messages come before them.
        repeats = not isinstance(prompt, list) or before[: len(prompt)] == prompt
        prompt = (before or prompt) if repeats else prompt + before
        chosen, rejected = chosen["content"], rejected["content"]
    elif implicit:
        prompt = shared_text(chosen, rejected)
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if row.get("score_chosen") is not None and row["score_chosen"] == row.get("score_rejected"):
        rejected = chosen  # a tie
    columns = {name: value for name, value in row.items() if name != "prompt"}
    return Problem(prompt, None, chosen, columns, origin, rejected, raw=implicit)


def _messages(value: Any, origin: str) -> list[dict[str, Any]]:
    def message(given: Any) -> dict[str, Any]:
        found = _without_nulls(given) if isinstance(given, dict) else {}
        if "from" in found and "role" not in found:
            found = {"role": _ROLES.get(str(found["from"]), found["from"]), "content": found.get("value")}
        content, calls = found.get("content", "" if found.get("tool_calls") else None), found.get("tool_calls", [])
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        whole = isinstance(calls, list) and all(isinstance(call, dict) for call in calls)
        if not (isinstance(found.get("role"), str) and isinstance(content, str) and whole):
            raise UserError(f'{origin}: expected text, or messages of text like {{"role": "user", "content": "..."}}.')
        return {key: item for key, item in found.items() if item != []} | {"content": content}

    return [message(each) for each in (value if isinstance(value, list) and value else [None])]


def _without_nulls(value: Any) -> Any:
    """Parquet gives every message the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
