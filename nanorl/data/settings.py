"""The settings that say how problems are read, posed and scored. Training and sampling share them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from nanorl.support.console import UserError, brief, flag
from nanorl.support.settings import as_items, path_text, setting, typed

ToolSpec = str | Callable[..., Any]
# What may be a fault in the data, or may be meant. Each stops a run, unless --allow names it.
Doubt = Literal[
    "multiline-cells",
    "control-characters",
    "damaged-text",
    "missing-shards",
    "unread-files",
    "unclear-labels",
    "total-row",
]


def _doubts(name: str, value: Any) -> tuple[str, ...]:
    return tuple(typed(name, item, Doubt) for item in as_items(value))


def _encodings(name: str, value: Any) -> tuple[str, ...]:
    encodings: tuple[str, ...] = typed(name, value, tuple[str, ...])
    for encoding in encodings:
        try:
            "a".encode(encoding)
        except (LookupError, ValueError):
            raise UserError(f"{flag(name)} takes a name such as utf-8 or cp1251, not {brief(encoding)}.") from None
    return encodings


def _text_or_none(name: str, value: Any) -> str | None:
    return None if value in ("", "none") else typed(name, value, str)


def _texts_or_none(name: str, value: Any) -> tuple[str, ...]:
    return () if as_items(value) == ["none"] else typed(name, value, tuple[str, ...])


def _tool_specs(name: str, value: Any) -> tuple[ToolSpec, ...]:
    return tuple(item if callable(item) else path_text(name, item) for item in as_items(value))


def _env_spec(name: str, value: Any) -> ToolSpec:
    if not callable(value) and hasattr(value, "step"):
        raise UserError(f"every episode needs an environment of its own, so {name} must be the class, not an instance.")
    return value if callable(value) else path_text(name, value)


def each_task(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A run's settings as each of its tasks has them, by its name. A run without `tasks` has one, with no name."""
    tables = settings.get("tasks") or {"": {"weight": 1.0}}
    return {name: {**settings, **table, "tasks": {}} for name, table in tables.items()}


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    encoding: tuple[str, ...] = setting((), "of the data's files, as cp1251; repeat it to give a choice", _encodings)
    allow: tuple[str, ...] = setting((), "a doubt about the data that must not stop the run; repeatable", _doubts)
    pool_eval_data: bool = setting(False, "score several held-out files as one set, and not apart")
    prompt_column: str | None = setting(None, "where the data has its prompts; a.b reaches inside a column")
    answer_column: str | None = setting(None, "where it has its gold answers")
    completion_column: str | None = setting(None, "where it has the completions that SFT imitates")
    label_column: str | None = setting(None, "where false or 0 marks a completion that SFT must skip; or none")
    system_column: str | None = setting(None, "where it has each row's system message; or none")
    tools_column: str | None = setting(None, "where it has the schemas of each row's tools; or none")
    history_column: str | None = setting(None, "where it has the turns before each prompt; or none")
    all_turns: bool | None = setting(
        None,
        "SFT trains on every assistant message, even in a prompt, or on only the last; without it, all but a prompt's",
    )
    prompt_template: str | None = setting(
        None, "text in which {prompt} and each {column} are filled in; or none", _text_or_none
    )
    system_prompt: str | None = setting(None, "a system message before every prompt; or none", _text_or_none)
    chat_arg: tuple[str, ...] = setting(
        (), "NAME=VALUE for the chat template, as enable_thinking=false; repeatable; or none", _texts_or_none
    )
    raw: bool = setting(False, "use prompts as they are, with no chat template")
    trust_template: bool = setting(False, "go on even if the chat template drops part of a row, or frames it twice")

    reward_arg: tuple[str, ...] = setting((), "ARGUMENT=COLUMN: give rewards a column under that name; repeatable")
    reward_input: Literal["auto", "text", "messages"] = setting(
        "auto", "how rewards get prompts and completions; auto is messages for chat data, as in TRL"
    )
    unfinished_score: float = setting(-1.0, "what a reward model gives a completion that never stopped")
    cut_off_reward: Literal["lowest", "earned"] = setting(
        "lowest", "an episode that a limit cuts off ranks last in its batch, or keeps what it has earned"
    )

    env: ToolSpec | None = setting(None, "file.py:name or module:name, which makes an environment", _env_spec)
    env_seconds: float = setting(300.0, "a longer reset or step counts as a hang", above=0, most=86_400)
    env_workers: int = setting(256, "slow steps that a rank runs at once", least=1)

    tools: tuple[ToolSpec, ...] = setting(
        (), "calculator, python, file.py:function, file.py:Class or none; repeatable", _tool_specs
    )
    tool_format: Literal["auto", "template", "tags", "inline"] = setting("auto", "how a call is written")
    max_turns: int | None = setting(None, "an episode is cut off after this many turns; with tools, 8", least=1)
    tool_seconds: float = setting(10.0, "the longest that one call may take", above=0, most=86_400)
    tool_tokens: int = setting(256, "a longer result is cut", least=1)
    tool_workers: int = setting(8, "calls that a rank runs at once", least=1)
    unsandboxed_python: bool = setting(False, "without bubblewrap, let the model's code reach your files and network")

    def refuse(self, doubt: Doubt, message: str, otherwise: str) -> None:
        """Stop with this message, unless the user has settled the doubt."""
        if doubt not in self.allow:
            raise UserError(f"{message} {otherwise}, give --allow {doubt}.")

    def pairs(self, name: str) -> dict[str, str]:
        """A repeatable NAME=VALUE setting."""
        parts = [spec.partition("=") for spec in getattr(self, name)]
        for key, equals, _ in parts:
            if not (key.isidentifier() and equals):
                raise UserError(f"{flag(name)} takes NAME=VALUE, not {brief(key)}.")
        return {key: value for key, _, value in parts}

    def chat_arguments(self) -> dict[str, Any]:
        def value(text: str) -> Any:
            try:
                return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
            except (ValueError, RecursionError):
                return text

        return {name: value(text) for name, text in self.pairs("chat_arg").items()}
