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
from nanorl.run.saved_settings import described
from nanorl.support.console import UserError, note
from nanorl.support.settings import Texts, as_items, checked_as_flags
from nanorl.tasks import catalog
from nanorl.tools.functions import tool_class

_OF_A_TASK = ("temperature", "max_new_tokens", "max_prompt_tokens", "eval_problems", "tools", "env")
_NOT_REPEATED = (*PROMPTING, "all_turns", "unsandboxed_python")
_REPEATED = [field.name for field in fields(TaskSettings) if field.name not in _NOT_REPEATED]
_REPEATED += ["reward", "seed", "max_prompt_tokens", "eval_problems"]


def _names_problems(chosen: dict[str, Any]) -> bool:
    return any(chosen.get(name) for name in ("task", "data", "env")) or bool(tool_class(chosen.get("tools", ())))


def fitting_task(model: Inheritance, chosen: dict[str, Any]) -> Inheritance:
    """Of a model that had several tasks, the one that the user means: by its name, or else by its problems."""
    if not model.tasks or chosen.get("task") in model.tasks:
        return model.of_task(chosen.get("task") or "")
    runs = {name: model.of_task(name).run_settings() for name in model.tasks if _names_problems(chosen)}
    fitting = [name for name, run in runs.items() if _has_same_source(run, chosen) and _has_same_data(run, chosen)]
    if len(fitting) == 1:
        return model.of_task(fitting[0])
    note(f"this model had the tasks {', '.join(model.tasks)}. For the prompt and rewards of one, give --task NAME.")
    return model


def own_problems(model: Inheritance, chosen: dict[str, Any]) -> dict[str, Any]:
    """The task and the data of the model's run, if the user has named one of its tasks, or no problems at all."""
    if not model.task_name and _names_problems(chosen):
        return {}
    if chosen.get("data"):
        return {"task": None if chosen.get("task") == model.task_name else chosen.get("task")}
    run = model.run_settings()
    data = run.get("eval_data") or run.get("data")
    if str(data).startswith("<"):
        raise UserError("the run's problems came from Python, so it could not keep them. Give them again as data.")
    task = None if run.get("eval_data") else model.settings.get("task")
    return {"task": task, "data": Texts(data) if isinstance(data, list) else data}


def run_on_like_problems(model: Inheritance, chosen: dict[str, Any]) -> dict[str, Any]:
    """The settings of the model's run, if its columns and rewards fit these problems.

    They fit the run's own problems, and another file with the same columns. That is then all for evaluation.
    """
    run = model.run_settings()
    if not _has_same_source(run, chosen):
        return {}
    if _has_same_data(run, chosen):
        return run
    ours, theirs = _files(run, chosen)
    if model.task_name or (ours and theirs and _same_columns(ours[0], theirs[0], run)):
        return run | {"eval_data": chosen["data"], "eval_problems": None}
    return {}


def _has_same_source(run: dict[str, Any], chosen: dict[str, Any]) -> bool:
    asked = with_full_paths({name: chosen.get(name) for name in ("task", "env")}, Path.cwd())
    return bool(run) and all(not value or described(value) == run[name] for name, value in asked.items())


def _has_same_data(run: dict[str, Any], chosen: dict[str, Any]) -> bool:
    return not chosen.get("data") or _same_files(*_files(run, chosen))


def _files(run: dict[str, Any], chosen: dict[str, Any]) -> tuple[list[Path], list[Path]]:
    """Those that the user has given, and those from which the run took its held-out problems."""
    ours = [Path(path).expanduser() for path in paths_of(chosen.get("data"))]
    return ours, list(map(Path, as_items(run["eval_data"] or run["data"] or ())))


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
