"""Problems from a JSON Lines or CSV file."""

import codecs
import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanorl.console import UserError
from nanorl.tasks.preferences import from_openai, post_prompt, shared_text
from nanorl.tasks.problems import Problem

_PROMPT = ("prompt", "question", "problem", "query", "messages")
_ANSWER = ("answer", "solution")
_DEMONSTRATION = ("completion", "response", "reference_responses")


def read_problems(path: Path) -> list[Problem]:
    rows = _csv_rows if path.suffix.lower() == ".csv" else _json_rows
    problems = [_problem(row, origin) for origin, row in rows(_text(path), path.name)]
    if not problems:
        raise UserError(f"{path} has no rows.")
    return problems


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        where = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path} line {where} is not UTF-8. Save the file in UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _csv_rows(text: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every cell stays text, and an empty one is absent."""
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=text.partition("\n")[0].count), strict=True)
    header: list[str] = []
    line = 1  # where the next row starts: a cell may span lines
    try:
        for cells in reader:
            origin, line = f"{name} line {line}", reader.line_num + 1
            if not header:
                header = cells
            elif any(cells[len(header) :]):
                raise UserError(f"{origin} has more cells than the header. Put quotes around text with a comma.")
            elif any(cells):
                yield origin, {column: cell or None for column, cell in zip(header, cells, strict=False) if column}
    except csv.Error as error:
        raise UserError(f"{name} line {line} is not valid CSV ({error}). Check its quotes.") from None


def _json_rows(text: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    # Not splitlines(), which also cuts at U+2028 inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        origin = f"{name} line {number}"
        try:
            row = json.loads(line.lstrip("\ufeff"))  # joined files have a BOM in the middle
            json.dumps(row, ensure_ascii=False).encode()  # half of a surrogate pair cannot be tokenized
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{origin} is not valid JSON ({reason}). Each line must hold one JSON object.") from None
        if not isinstance(row, dict):
            raise UserError(f'{origin} is not an object. Each line must look like {{"prompt": ..., "answer": ...}}.')
        yield origin, row


def _problem(row: dict[str, Any], origin: str) -> Problem:
    def column(names: tuple[str, ...]) -> Any:
        present = {name.strip().lower(): value for name, value in row.items() if value is not None}
        return next((present[name] for name in names if name in present), None)

    if "summaries" in row and "info" in row:
        row = from_openai(row, origin)
    elif row.keys() >= {"subreddit", "title", "post", "summary"} and column(_PROMPT) is None:  # OpenAI's posts
        row = row | {"prompt": post_prompt(row), "completion": row["summary"] and f" {row['summary']}"}
    if column(("chosen",)) is not None and column(("rejected",)) is not None:
        # Beside answers that are conversations, `messages` is usually a copy of the chosen one.
        names = _PROMPT if isinstance(column(("chosen",)), str) else _PROMPT[:-1]
        return _pair(column(names), column(("chosen",)), column(("rejected",)), row, origin)
    prompt, answer, demonstration = column(_PROMPT), column(_ANSWER), column(_DEMONSTRATION)
    if prompt is None:
        raise UserError(
            f"{origin} has no prompt. Its filled columns are {[name for name in row if row[name] is not None]}; "
            f"name one of them {' or '.join(_PROMPT)}."
        )
    if not isinstance(prompt, str):
        prompt = _messages(prompt, origin)
        if prompt[-1]["role"] == "assistant":
            demonstration = prompt.pop()["content"]
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise UserError(f"{origin} has an empty prompt. Fill it in or remove the row.")
    if isinstance(demonstration, list):
        demonstration = "".join(message["content"] for message in _messages(demonstration, origin))
    if isinstance(answer, list | dict):  # only a user's reward can know what it means
        answer = None
    if answer is not None:
        demonstration = answer if demonstration is None else demonstration
        answer = str(answer).rpartition("####")[2].strip() or None  # GSM8K: the working, then "#### 72"
    columns = {name: value for name, value in row.items() if name != "prompt"}
    return Problem(prompt, answer, None if demonstration is None else str(demonstration), columns, origin)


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
    def is_message(m: Any) -> bool:
        return isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str)

    if not (isinstance(value, list) and value and all(map(is_message, value))):
        raise UserError(f'{origin}: expected text, or a list of messages like {{"role": "user", "content": "..."}}.')
    return [{key: item for key, item in message.items() if item is not None} for message in value]
