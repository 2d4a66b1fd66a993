"""Settings as config.json holds them, and as --resume takes them back.

A Python object is not stored, since nothing in a run folder may need pickle. Its description is stored in its
place, and a resume must pass an object with the same description.
"""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nanorl.data.python_rows import PythonRows
from nanorl.losses import Algorithm
from nanorl.run.paths import map_paths, model_paths, paths_in
from nanorl.run.recipes import read_recipe
from nanorl.run.task_tables import Tables
from nanorl.storage.run_folder import FREE_ON_RESUME, RECORDED_ON_RESUME, kept_copy, saved_config
from nanorl.support.console import UserError, brief, flag
from nanorl.support.settings import as_items, checked_as_flags, declared_settings
from nanorl.support.user_code import name_of


def described(value: Any) -> Any:
    """A setting's value, with each Python object in it replaced by its description."""
    if isinstance(value, PythonRows):  # the rows themselves are checked by the data's fingerprint
        return repr(value)
    if isinstance(value, Algorithm):
        # Only the parts that are set, so that a new field leaves it alone. Renaming a field would block resumes.
        parts = {name: part for name, part in vars(value).items() if part and not isinstance(part, Mapping)}
        outline = sorted((name, name_of(part) if callable(part) else part) for name, part in parts.items())
        return f"<Algorithm {zlib.crc32(ascii(outline).encode()):08x} from Python>"
    if callable(value):
        return f"<function {name_of(value)} from Python>"
    if isinstance(value, dict):
        return {name: described(item) for name, item in value.items()}
    if not isinstance(value, tuple):
        return value
    if len(value) == 2 and isinstance(value[1], float):  # a reward function with its weight
        return f"{described(value[0])}@{value[1]}"
    return tuple(described(item) for item in value)


def python_objects(values: dict[str, Any]) -> list[str]:
    """The names of the settings that hold one."""
    return [name for name, value in values.items() if described(value) != value]


def _same_but_for_paths(name: str, value: Any, saved: Any) -> bool:
    """On a resume a path may change. resuming.py checks that the content has not."""
    if name == "tasks":
        return not _changes_in_tasks(value, saved)
    ours, theirs = (as_items(map_paths(name, each, lambda _: "<path>")) for each in (described(value), saved))
    return ours == theirs


def _changes_in_tasks(tables: Tables, saved: Tables) -> list[str]:
    """A setting that a table leaves out keeps its saved value."""
    if tables.keys() != saved.keys():
        return [f"the tasks (the run has {', '.join(saved) or 'no tables of tasks'})"]
    return [
        f"{name} of the task {task} (the run has {brief(saved[task].get(name), 160)})"
        for task, table in tables.items()
        for name, value in table.items()
        if name not in FREE_ON_RESUME and not _same_but_for_paths(name, value, saved[task].get(name))
    ]


def resumed(settings: Any, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Values for the dataclass `settings`: those of the run in --out, with the changes that a resume allows.

    The second result holds those of them that the user chose, then or now.
    """
    if not given.get("out"):
        raise UserError("--resume needs --out, the folder of the run to continue.")
    config = saved_config(Path(given["out"]))
    objects = config["python_objects"]
    if any(name not in given for name in objects):
        raise UserError(
            f"the run in {given['out']} was started from Python, with objects for {' and '.join(objects)}. A run "
            "folder cannot store those, so the command line cannot resume it. In Python, pass the same objects "
            "again: nanorl.train(nanorl.Config(..., out=FOLDER, resume=True))"
        )
    saved: dict[str, Any] = {}
    for name, value in config["settings"].items():
        if name in objects:
            saved[name] = tuple(value) if isinstance(value, list) else value
        else:
            saved |= checked_as_flags(settings, {name: value})
    kept = [path for role, path in model_paths(saved).items() if kept_copy(Path(given["out"]), role).is_dir()]
    if kept:  # the original may be gone, and then its path has not been completed
        given = given | {name: saved[name] for name in given if _is_same_in_full(given[name], saved[name])}
    tables = saved["tasks"]
    if "tasks" in given and (changes := _changes_in_tasks(given["tasks"], tables)):
        raise UserError(f"--resume cannot change {', '.join(changes)}. Start a new run from this one's model.")
    if "set" in given:
        given = given | {"set": declared_settings(saved["set"], given["set"])}

    fixed = [name for name in given if name not in FREE_ON_RESUME + RECORDED_ON_RESUME]
    changed = [name for name in fixed if not _same_but_for_paths(name, given[name], saved[name])]
    if changed:
        was = ", ".join(f"{flag(name)} (the run has {brief(saved[name], 160)})" for name in changed)
        raise UserError(f"--resume cannot change {was}. Leave that out, or start a new run from this one's model.")
    chosen_then = saved if config["given"] is None else {name: saved[name] for name in config["given"]}
    chosen = chosen_then | given
    if paths_in("recipe", given.get("recipe")):  # its paths are relative to it, so they move when it does
        for name, value in read_recipe(settings, given["recipe"], chosen).items():
            if name not in chosen and _same_but_for_paths(name, value, saved[name]):
                saved[name] = value
    _check_paths_exist({name: value for name, value in saved.items() if name not in given}, kept)
    values = saved | given
    return values | {"tasks": {task: table | values["tasks"][task] for task, table in tables.items()}}, chosen


def _is_same_in_full(value: Any, saved: Any) -> bool:
    ours, theirs = as_items(value), as_items(saved)
    if len(ours) != len(theirs) or not all(isinstance(item, str) for item in ours):
        return False
    return all(b in (a, os.path.realpath(a)) for a, b in zip(ours, theirs, strict=True))


def _check_paths_exist(saved: dict[str, Any], kept: list[str]) -> None:
    gone = []
    for name, value in saved.items():
        for path in map(Path, paths_in(name, value)):
            is_needed = name != "recipe" and str(path) not in kept
            if is_needed and path.is_absolute() and not path.exists():  # a hub name is not absolute
                gone.append(f"{flag(name)} {path}")
    if gone:
        lines = "\n  ".join(gone)
        raise UserError(f"this run used files that are gone. If they have moved, give their new paths:\n  {lines}")
