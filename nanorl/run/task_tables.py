"""The setting `tasks`: for each task's name, a table of the settings in which it differs from the rest of the run."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from nanorl.data.settings import TaskSettings
from nanorl.support.console import UserError, brief
from nanorl.support.settings import checked, defaults_of, typed, unknown_setting

OF_PROBLEMS = ("task", "data", "eval_data", "env")  # they say where the problems come from
_LIMITS = ("max_new_tokens", "max_prompt_tokens", "max_answer_tokens", "eval_problems", "eval_samples")
OF_A_TASK = {*defaults_of(TaskSettings), *OF_PROBLEMS, *_LIMITS, "reward"}
Tables = dict[str, dict[str, Any]]


@contextmanager
def naming_task(name: str) -> Iterator[None]:
    """An error in this block says which task it is about. The only task of a run has no name."""
    try:
        yield
    except UserError as error:
        if not name:
            raise
        raise UserError(f"the task {name}: {error}") from error.__cause__


def checked_tables(settings: Any, tables: Any) -> Tables:
    """`settings` is the dataclass whose fields the tables may hold."""
    if not isinstance(tables, Mapping) or not all(isinstance(table, Mapping) for table in tables.values()):
        raise UserError(
            f"tasks needs a table of settings for each name, not {brief(tables)}. In a recipe, write [tasks.maths]. "
            'In Python, write tasks={"maths": {"data": rows}}. For one built-in task, give --task.'
        )
    result = {}
    for name, table in tables.items():
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,63}", name)):
            raise UserError(
                f"{brief(name)} cannot name a task, since it goes into the names of metrics. "
                "Use up to 64 letters, digits, dots, dashes and underscores, and start with a letter or a digit."
            )
        with naming_task(name):
            result[name] = _checked_table(settings, {str(key).replace("-", "_"): x for key, x in table.items()})
    return result


def _checked_table(settings: Any, table: dict[str, Any]) -> dict[str, Any]:
    weight = {"weight": table.pop("weight")} if "weight" in table else {}
    for name in table:
        if name not in defaults_of(settings):
            raise unknown_setting(name, [*OF_A_TASK, "weight"], algo=None)
        if name not in OF_A_TASK:
            raise UserError(f"{name} does not describe a task: it is the same for the whole run. Give it beside tasks.")
    return checked(settings, table) | {name: _checked_weight(value) for name, value in weight.items()}


def _checked_weight(value: Any) -> float:
    with suppress(UserError):
        if (weight := typed("weight", value, float)) >= 0:
            return weight
    raise UserError(f"its weight must be a number above 0, or 0 to only evaluate it, and not {brief(value)}.")
