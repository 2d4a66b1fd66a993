"""What a run is made of, by content: its data, its models and the user's code.

config.json holds it, so that --resume and a comparison can tell whether two things are the same.
"""

import itertools
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nanorl.data.problems import Problem, without_address
from nanorl.pretrained import Pretrained
from nanorl.report.headline import source_and_weight
from nanorl.run.algorithms import load_algorithm, own_parts
from nanorl.run.config import Config, configs_of_tasks, values_of
from nanorl.run.paths import model_paths, paths_in
from nanorl.run.plan import Plan
from nanorl.run.saved_settings import described
from nanorl.storage import run_folder
from nanorl.support import code_identity
from nanorl.support.files import checksum
from nanorl.support.user_code import file_behind, source_files

_MODEL_FILES = ("*config.json", "tokenizer.json", "*.jinja")  # the weights are large, and have their fingerprint


def models_of(plan: Plan) -> dict[str, list[Pretrained]]:
    """By the name of their fingerprint."""
    models: dict[str, list[Pretrained]] = defaultdict(list)
    for role, (_, model) in plan.opened.items():
        models["reward model" if role.startswith("reward") else role].append(model)
    return models


def fingerprints(plan: Plan) -> dict[str, Any]:
    """Of what may never change within a run."""
    data = {name: _data_fingerprint(each.task.problems + each.held_out.problems) for name, each in plan.tasks.items()}
    found: dict[str, Any] = {f"data of the task {name}": fingerprint for name, fingerprint in data.items() if name}
    found |= {"data": data if plan.config.tasks else data[""], "model": None}
    for name, models in models_of(plan).items():
        found[name] = " ".join(model.fingerprint() for model in models)
    return found


def _data_fingerprint(problems: list[Problem]) -> int:
    """Of the rows as they were parsed and split. A change to either can block the resume of a stored run."""
    rows = [(p.prompt, p.answer, p.demonstration, p.columns, *filter(None, [p.rejected])) for p in problems]
    try:
        text = json.dumps(rows, sort_keys=True, default=without_address)
    except TypeError:  # a cell from Python is a dict with keys that JSON cannot hold or sort
        text = without_address(rows)
    return zlib.crc32(text.encode(errors="replace"))


def checksums(plan: Plan) -> dict[str, Any]:
    """Of the user's code, recipe and models, by path. They tell a file that has moved from one that differs."""
    config = plan.config
    found: dict[str, Any] = file_checksums(_code_files(config) + paths_in("recipe", config.recipe))
    for role, path in model_paths(values_of(config)).items():
        name, model = plan.opened[role]
        if name == path and not model.other_weights:  # a checkpoint and the run's own copy have no files to watch
            folders = model.folder, model.tokenizer_folder  # an adapter may bring its own tokenizer
            files = [file for folder in folders for kind in _MODEL_FILES for file in sorted(folder.glob(kind))]
            found[path] = {file.name: checksum(file) for file in files}
    return found


def file_checksums(files: Iterable[str]) -> dict[str, str]:
    return {file: checksum(Path(file)) for file in files if Path(file).is_file()}


def bound_values(config: Config) -> dict[str, str | None]:
    """Of the functions and classes that were given from Python. One file may give many, as with `partial`."""
    found: dict[str, str | None] = {}
    for name, function in _functions(config).items():
        found |= code_identity.bound_values(function, name)
    return found


def add_what_running_shows(config: Config, out: Path) -> None:
    """A function may find a module only when it is called. And a value that it changes is its state, not a setting."""
    saved, now = run_folder.saved_config(out), bound_values(config)
    then = saved["bound_values"]
    values = {name: then.get(name) if then.get(name) == now.get(name) else None for name in then | now}
    files = file_checksums(file for file in _code_files(config) if file not in saved["checksums"])
    if files or values != then:
        run_folder.add_to_config(out, checksums=saved["checksums"] | files, bound_values=values)


def _specs(config: Config) -> dict[str, list[Any]]:
    """The rewards, tools and environments of all its tasks."""
    tasks = configs_of_tasks(config).values()
    return {
        "reward": [spec if isinstance(spec, str) else spec[0] for task in tasks for spec in task.reward],
        "tool": [spec for task in tasks for spec in task.tools],
        "env": [task.env for task in tasks],
    }


def _functions(config: Config) -> dict[str, Any]:
    functions = {} if isinstance(config.algo, str) else own_parts(load_algorithm(config.algo))
    for name, specs in _specs(config).items():
        for number, spec in enumerate(specs, 1):
            if callable(spec):
                functions[name if number == 1 else f"{name}_{number}"] = spec
    return functions


def _code_files(config: Config) -> list[str]:
    sources = paths_in("algo", described(config.algo))  # files and modules
    models = model_paths(values_of(config)).values()
    for spec in itertools.chain(*_specs(config).values()):
        if isinstance(spec, str) and source_and_weight(spec)[0] not in models:
            sources.append(spec.rpartition(":")[0])
    files = source_files(_functions(config).values()) + [file_behind(source) for source in sources if source]
    return code_identity.with_imports(files)
