"""Which column of a file plays which role. That is decided once for the whole file, and shown to the user."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nanorl.data import prompt_template
from nanorl.data.cells import Row, lookup, plain_name
from nanorl.data.messages import text_or_messages
from nanorl.data.settings import TaskSettings
from nanorl.support.console import UserError, brief, one_line

# For each role, the first of these names that the file has counts.
_CONVERSATION = ("messages", "conversations")
_USUAL = {
    "prompt": ("prompt", "question", "problem", "query", "instruction", *_CONVERSATION, "input", "text"),
    "answer": ("reward_model.ground_truth", "answer", "final_answer", "ground_truth", "target", "solution"),
    "completion": ("completion", "response", "output", "reference_responses", "solution", "extra_info.answer"),
}
_CONTEXT = {"system": ("system", "system_prompt", "system_message"), "tools": ("tools",), "history": ("history",)}
_LABEL = ("label", "kto_tag")
KNOWN = frozenset({*_USUAL["prompt"], *_USUAL["answer"], *_USUAL["completion"], "chosen", "summaries"})
_VERDICTS = [  # (good, bad), as data sets spell them
    *[("true", "false"), ("1", "0"), ("1", "-1"), ("yes", "no")],
    *[("good", "bad"), ("desirable", "undesirable"), ("correct", "incorrect"), ("chosen", "rejected")],
]
_SHOWN_AS = {
    "prompt": "prompt",
    "input": "added to the prompt",
    "answer": "gold answer",
    "completion": "completion for SFT",
    "conversation": "conversation for SFT",
    "label": "marks good and bad completions",
    "unclear_label": "a class, or a mark of good and bad completions",
    "chosen": "chosen",
    "rejected": "rejected",
    "system": "system message",
    "tools": "tool schemas",
    "history": "earlier turns",
}


@dataclass(frozen=True)
class Columns:
    """The name of each role's column, or None."""

    prompt: str | None = None
    input: str | None = None  # Alpaca's, which follows the instruction
    answer: str | None = None
    completion: str | None = None  # what follows the prompt. Without it, SFT imitates the answer column.
    conversation: str | None = None  # messages that hold both the prompt and the completion
    label: str | None = None
    unclear_label: str | None = None  # SFT cannot go on until the user says whether it is a label
    chosen: str | None = None
    rejected: str | None = None
    system: str | None = None
    tools: str | None = None
    history: str | None = None

    def prompt_is(self, *names: str) -> bool:
        return plain_name(self.prompt or "") in names

    @property
    def prompt_is_conversation(self) -> bool:
        return self.prompt_is(*_CONVERSATION)

    @property
    def are_documents(self) -> bool:
        """Each row is one text, which SFT imitates whole."""
        return self.prompt_is("text") and not (self.answer or self.completion or self.conversation or self.chosen)


def named_by_flags(settings: TaskSettings) -> dict[str, str]:
    roles = {
        "prompt": settings.prompt_column,
        "answer": settings.answer_column,
        "completion": settings.completion_column,
        "label": None if settings.label_column == "none" else settings.label_column,
    }
    return {role: column for role, column in roles.items() if column}


def choose_columns(rows: Sequence[Row], source: str, settings: TaskSettings) -> Columns:
    names = _filled_names(rows)
    found: dict[str, str | None] = dict(named_by_flags(settings))
    for role, name in found.items():
        if not _has(rows, str(name)):
            raise UserError(f"--{role}-column {name}: {source} has nothing there. Its columns are {names}.")
    for role, usual in _USUAL.items():
        if role not in found:
            found[role] = _first_of(usual, names, rows, f"--{role}-column")
    columns = Columns(**found)
    if columns.prompt_is("instruction"):
        columns = replace(columns, input=_first_of(["input"], names, rows))

    chosen, rejected = _first_of(["chosen"], names, rows), _first_of(["rejected"], names, rows)
    if chosen and rejected and plain_name(settings.completion_column or "chosen") == "chosen":
        return Columns(columns.prompt, columns.input, settings.answer_column, chosen=chosen, rejected=rejected)
    if not (columns.prompt or settings.prompt_template):
        raise UserError(f"{source} has no column of prompts. Its columns are {names}. Name one with --prompt-column.")
    if not settings.completion_column:
        columns = _with_conversation(columns, names, rows)
    return _with_label(columns, names, rows, settings)


def with_context(columns: Columns, rows: Sequence[Row], source: str, settings: TaskSettings) -> Columns:
    """With those that the model reads before the prompt. One that reaches it in another way is not added again."""
    names = _filled_names(rows)
    taken = [*filter(None, vars(columns).values()), *prompt_template.fields_of(settings.prompt_template or "")]
    free = [] if columns.are_documents else [name for name in names if plain_name(name) not in map(plain_name, taken)]
    found = {}
    for role, usual in _CONTEXT.items():
        named = getattr(settings, f"{role}_column")
        if named and named != "none" and not _has(rows, named):
            raise UserError(f"--{role}-column {named}: {source} has nothing there. Its columns are {names}.")
        if named != "none":
            found[role] = named or _first_of(usual, free, rows, f"--{role}-column")
    return replace(columns, **found)


def has_prompts(rows: Sequence[Row], settings: TaskSettings) -> bool:
    usual = _first_of(_USUAL["prompt"], _filled_names(rows), rows)
    return bool(usual or settings.prompt_column or settings.prompt_template)


def _with_conversation(columns: Columns, names: list[str], rows: Sequence[Row]) -> Columns:
    """Messages in the prompt's own column come first. Beside a prompt, they stand in for a missing completion."""
    if columns.prompt and not columns.prompt_is("prompt"):  # there, a last answer is one to be continued
        # Beside a completion or an answer, an earlier turn of the assistant's is part of the prompt.
        turns = slice(-1, None) if columns.completion or columns.answer else slice(None)
        if any("assistant" in _roles(row, columns.prompt)[turns] for row in rows):
            return replace(columns, conversation=columns.prompt, completion=None)
    other = _first_of(_CONVERSATION, names, rows)
    is_free = other and other != columns.prompt and not columns.completion
    if is_free and any(_roles(row, other)[-1:] == ["assistant"] for row in rows):
        return replace(columns, conversation=other)
    return columns


def _roles(row: Row, column: str | None) -> list[str]:
    origin, cells = row
    value = text_or_messages(lookup(cells, column), origin)
    return [message["role"] for message in value] if isinstance(value, list) else []


def _with_label(columns: Columns, names: list[str], rows: Sequence[Row], settings: TaskSettings) -> Columns:
    """As in TRL's unpaired preferences. A column with other values than a good and a bad one holds classes."""
    label = columns.label if settings.label_column else _first_of(_LABEL, names, rows)
    if not label:
        return columns
    words = {_word(row, label) for _, row in rows} - {""}
    holds_verdicts = "false" in words or any(words <= set(pair) for pair in _VERDICTS)
    if settings.label_column and not holds_verdicts:
        raise UserError(
            f"--label-column {label} must hold true or false, or 1 or 0, and it has {brief(sorted(words))}."
        )
    has_another_role = plain_name(label) in {plain_name(name) for name in vars(columns).values() if name}
    has_completions = columns.completion or columns.conversation or columns.answer
    if not (has_completions and holds_verdicts) or has_another_role:
        return columns
    is_trls = (columns.completion or columns.conversation) and words & {"false", "undesirable", "rejected"}
    if is_trls or plain_name(label) == "kto_tag" or "unclear-labels" in settings.allow:
        return replace(columns, label=label)
    return replace(columns, unclear_label=label)


def is_labelled_bad(row: dict[str, Any], label: str | None) -> bool:
    return _word(row, label) in [bad for _, bad in _VERDICTS]


def _word(row: dict[str, Any], label: str | None) -> str:
    cell = lookup(row, label)
    return "" if cell is None else str(cell).strip().lower().removesuffix(".0")


def _filled_names(rows: Sequence[Row]) -> list[str]:
    return list({name: None for _, row in rows for name, value in row.items() if value is not None})


def _has(rows: Sequence[Row], name: str) -> bool:
    return any(lookup(row, name) is not None for _, row in rows)


def _first_of(usual: Sequence[str], names: list[str], rows: Sequence[Row], flag: str = "") -> str | None:
    """As the file spells it. If a row has it in two spellings, the `flag` must say which is meant."""
    for wanted in usual:
        spellings = [name for name in names if plain_name(name) == wanted]
        if len(spellings) > 1 and flag and any(row.keys() >= set(spellings) for _, row in rows):
            raise UserError(f"the data has the columns {spellings}. Choose one with {flag}.")
        if spellings:
            return spellings[0]
        if "." in wanted and _first_of([wanted.partition(".")[0]], names, rows) and _has(rows, wanted):
            return wanted
    return None


def describe(columns: Columns, rows: Sequence[Row], source: str, settings: TaskSettings, used: Sequence[str]) -> str:
    """The reading of a file, for the start of a run. `used` names further columns that went into it."""
    shown = {_SHOWN_AS[role]: name for role, name in vars(columns).items() if name}
    if columns.are_documents:
        shown["whole text for SFT"] = str(columns.prompt)
    elif columns.answer and not (columns.completion or columns.conversation):
        shown[_SHOWN_AS["completion"]] = columns.answer
    fields = prompt_template.fields_of(settings.prompt_template or "")
    if fields and "prompt" not in map(plain_name, fields) and not columns.prompt_is_conversation:
        shown.pop(_SHOWN_AS["prompt"], None)
        shown.pop(_SHOWN_AS["input"], None)

    lines = [f"{source} has {len(rows):,} rows. Its columns are read as:"]
    if fields:
        named = [name + (_gaps(rows, name) if _has(rows, name) else "") for name in fields]
        lines.append(f"  fields of --prompt-template: {', '.join(named)}")
    for role, name in shown.items():
        lines.append(f"  {role}: {name}{_gaps(rows, name)}")
    taken = {plain_name(part) for name in (*shown.values(), *fields, *used) for part in (name, name.partition(".")[0])}
    unused = [name for name in _filled_names(rows) if plain_name(name) not in taken]
    if unused:
        lines.append(f"  unused: {', '.join(unused)}")
        lines.append(
            "  The model does not see unused columns. --prompt-template can add them, and rewards can read them."
        )
    return "\n".join(one_line(line, 2000) for line in lines)


def _gaps(rows: Sequence[Row], name: str) -> str:
    empty = [origin for origin, row in rows if lookup(row, name) in (None, "")]
    return f" (empty in {len(empty):,} of the rows, first in {empty[0]})" if empty else ""
