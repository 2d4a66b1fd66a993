"""The settings with which sample.py evaluates a model. By default it measures as the model's run did."""

import filecmp
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from nanorl.data.cells import plain_name
from nanorl.data.python_rows import paths_of
from nanorl.data.reader import rows_of_file
from nanorl.data.settings import TaskSettings
from nanorl.run.paths import with_full_paths
from nanorl.run.prompting import PROMPTING, Inheritance
from nanorl.storage import run_folder
from nanorl.support.console import UserError, note
from nanorl.support.settings import as_items, checked_as_flags
from nanorl.tasks import catalog

_OF_A_TASK = ("temperature", "max_new_tokens", "max_prompt_tokens", "eval_problems", "tools", "env")
_NOT_REPEATED = (*PROMPTING, "all_turns", "unsandboxed_python")
_REPEATED = [field.name for field in fields(TaskSettings) if field.name not in _NOT_REPEATED]
_REPEATED += ["reward", "seed", "max_prompt_tokens", "eval_problems"]


def run_on_like_problems(model: Inheritance, chosen: dict[str, Any]) -> dict[str, Any]:
    """The settings of the model's run, if its columns and rewards fit these problems.

    They fit the run's own problems, and another file with the same columns. That is then all for evaluation.
    """
    if not model.run:
        return {}
    run = run_folder.saved_config(model.run)["settings"]
    asked = with_full_paths({name: chosen.get(name) for name in ("task", "env")}, Path.cwd())
    if any(value and value != run[name] for name, value in asked.items()):
        return {}
    ours = [Path(path).expanduser() for path in paths_of(chosen.get("data"))]
    theirs = list(map(Path, as_items(run["eval_data"] or run["data"] or ())))
    if not chosen.get("data") or _same_files(ours, theirs):
        return run
    if ours and theirs and _same_columns(ours[0], theirs[0], run):
        return run | {"eval_data": chosen["data"], "eval_problems": None}
    return {}


def _same_files(ours: list[Path], theirs: list[Path]) -> bool:
    if not ours or len(ours) != len(theirs) or not all(map(os.path.exists, ours + theirs)):
        return False
    return all(a.samefile(b) or filecmp.cmp(a, b, shallow=False) for a, b in zip(ours, theirs, strict=True))


def _same_columns(ours: Path, theirs: Path, run: dict[str, Any]) -> bool:
    reading = {name: run[name] for name in _REPEATED if name.endswith("_column") or name in ("allow", "encoding")}
    settings = TaskSettings(**checked_as_flags(TaskSettings, reading))
    try:
        a, b = (
            {plain_name(name) for _, row in rows_of_file(path, settings) for name in row} for path in (ours, theirs)
        )
    except UserError:  # the run's file is gone, or ours cannot be read as that was
        return False
    return a == b


def default_measure(model: Inheritance, run: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """For what the user has not `chosen`. The model's own values win, except over those of a task that is new to it."""
    task = chosen.get("task")
    of_task = {name: value for name, value in catalog.entry(task).defaults.items() if name in _OF_A_TASK}
    own: dict[str, Any] = {name: model.settings.get(name) for name in ("temperature", "max_new_tokens")}
    own["samples"] = model.settings.get("eval_samples")
    own = {name: value for name, value in own.items() if value is not None}
    if run:
        values, settled = own | {name: run[name] for name in _REPEATED}, {"env": run["env"]}
    elif task == model.settings.get("task"):
        values, settled = of_task | own, {"env": of_task.get("env")}
    else:
        values, settled = own | of_task, of_task
    values = {name: value for name, value in values.items() if name not in chosen} | model.prompting(settled | chosen)
    model.check_may_load("env", values.get("env"))
    if not model.may_load("reward", values.get("reward")):
        note(f"the run's reward is not loaded unless you give it: {', '.join(values.pop('reward'))}")
        values.pop("reward_arg", None)
    return values
