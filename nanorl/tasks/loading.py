"""From --task, --data and --eval-data to the problems to train on, and those held out."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Literal

from nanorl.collect import TRAINING_SEEDS
from nanorl.data import folders
from nanorl.data.cells import Row, lookup
from nanorl.data.columns import has_prompts
from nanorl.data.problems import FROM_A_SEED, Problem, Split, hold_out
from nanorl.data.python_rows import Data, PythonRows, paths_of
from nanorl.data.reader import as_problems, gold_in, numbered, restyled_all, rows_of_file
from nanorl.data.settings import TaskSettings
from nanorl.pretrained.chat import as_messages
from nanorl.support.console import UserError, note, warn
from nanorl.tasks import catalog
from nanorl.tasks.hosting import load_maker

Role = Literal["data", "eval_data"]


def load_split(
    task: str | None,
    data: Data | None,
    eval_data: Data | None,
    settings: TaskSettings,
    hold_out: bool = True,
    pairs: bool = False,
) -> Split:
    """Without `hold_out`, lone data is not split: it is all for evaluation. `pairs` are for preference learning."""
    entry = catalog.entry(task)
    has_own_problems = task and not entry.game
    if settings.env and has_own_problems:
        raise UserError(f"--env makes its own problems, so leave out --task {task}.")
    if not (has_own_problems or data) and load_maker(settings):
        if eval_data:
            raise UserError("--eval-data needs --data. Without data, an environment is evaluated on fresh seeds.")
        return Split([FROM_A_SEED], [FROM_A_SEED])
    if entry.generate or entry.preferences:
        made = _built_in(str(task), data, pairs, settings)
        if not made.train or not (made.held_out or eval_data):
            raise UserError(f"{data} has too few rows to hold a tenth of them out. Give --task {task} the whole set.")
        if not eval_data:
            return made
        given = _read_sets(eval_data, settings)
        if entry.preferences:
            given = [replace(problem, raw=True) for problem in given]
        return Split(made.train, given, is_the_users=True)

    if entry.download and not data:
        data = str(entry.download())
    if not data:
        raise UserError("there are no problems: give data, a task or an environment.")
    if not hold_out:
        return Split([], _read_sets(data, settings, role="data"))
    eval_data = eval_data or tuple(path for path in paths_of(data) if _has_held_out(path))
    train = read(data, "data", settings)
    name = " and ".join(Path(path).name for path in paths_of(data)) or "data"
    if train[0].row is None:
        _warn_of_odd_prompts(train, name)
    if eval_data:
        return Split(train, _read_sets(eval_data, settings), is_the_users=True)
    return _hold_out_a_tenth(train, name)


def some_of(problems: list[Problem], count: int, with_copies: bool = False) -> list[Problem]:
    """The same rows for every run, and not just the first: a file may be sorted.

    They are part of a saved run's fingerprint, so this choice must never change. `with_copies` widens it to `count`
    distinct problems, each with all the rows that repeat it. Files that are scored apart have `count` each.
    """
    sets = [list(rows) for _, rows in itertools.groupby(problems, lambda problem: problem.eval_set)]
    if len(sets) > 1:
        return [problem for rows in sets for problem in some_of(rows, count, with_copies)]
    if problems == [FROM_A_SEED]:  # each copy gets its own seed
        return problems * min(count, TRAINING_SEEDS.start)
    if len(problems) <= count:
        return problems
    random = Random("evaluate")
    chosen = random.sample(problems, count)
    if not with_copies:
        return chosen
    copies: dict[tuple[str, str | None], list[Problem]] = {}
    for problem in chosen + random.sample(problems, len(problems)):
        if len(copies) < count:
            copies[problem.key, problem.answer] = []
    for problem in problems:
        if (problem.key, problem.answer) in copies:
            copies[problem.key, problem.answer].append(problem)
    return [problem for rows in copies.values() for problem in rows]


def read(data: Data, role: Role, settings: TaskSettings) -> list[Problem]:
    """The problems of rows from Python, or of each file and folder in turn. The user is told how each was read."""
    if isinstance(data, PythonRows):
        return _as_problems(numbered(data, role), role, settings)
    problems = []
    paths = [Path(path) for path in paths_of(data)]
    if len(paths) > 1:  # one shard alone is a deliberate sample
        folders.check_shards(paths, settings)
    for path in paths:
        splits = folders.TRAIN if role == "data" else folders.HELD_OUT
        files = folders.whole_split(path, splits, settings) if path.is_dir() else [path]
        rows = [row for file in files for row in rows_of_file(file, settings)]  # shards are read as one file
        source = files[0].name if len(files) == 1 else f"{files[0].name} to {files[-1].name}"
        problems += _as_problems(rows, source, settings)
    return problems


def _as_problems(rows: Sequence[Row], source: str, settings: TaskSettings) -> list[Problem]:
    """For an environment, each keeps its whole row. A class of tools may be given prompts too, and a game may not."""
    if not load_maker(settings):
        return as_problems(rows, source, settings, show=True)
    if settings.env is None and has_prompts(rows, settings):
        problems = as_problems(rows, source, settings, show=True)
    else:
        column = settings.answer_column or "answer"
        unposed = [Problem("", gold_in(lookup(row, column)), columns=row, origin=origin) for origin, row in rows]
        problems = restyled_all(unposed, settings)
    names = dict.fromkeys(name for _, row in rows for name in row)
    note(f"reset gets each row of {source} ({len(rows):,} in all), with the columns {', '.join(names)}.")
    return [replace(problem, row=row) for problem, (_, row) in zip(problems, rows, strict=True)]


def _read_sets(data: Data, settings: TaskSettings, role: Role = "eval_data") -> list[Problem]:
    """To evaluate on. Of a folder, that is its held-out split if it has one. Of several files, each is a set."""
    if isinstance(data, PythonRows):
        return read(data, role, settings)
    paths = paths_of(data)
    if len(paths) > 1 and role == "eval_data":
        folders.check_shards(list(map(Path, paths)), settings)
    sets: dict[str, list[Problem]] = {}
    for path, name in zip(paths, folders.set_names(paths), strict=True):
        problems = read(path, "eval_data" if _has_held_out(path) else role, settings)
        sets.setdefault("" if settings.pool_eval_data else name, []).extend(problems)
    return [replace(problem, eval_set=name if len(sets) > 1 else "") for name in sets for problem in sets[name]]


def _has_held_out(path: str) -> bool:
    return Path(path).is_dir() and bool(folders.files_of(Path(path), folders.HELD_OUT))


def _built_in(task: str, data: Data | None, pairs: bool, settings: TaskSettings) -> Split:
    entry = catalog.entry(task)
    if entry.generate:
        if data:
            raise UserError(f"--task {task} makes its own problems. Give either it or --data.")
        made = entry.generate()
    elif isinstance(data, PythonRows):
        raise UserError(f"the task {task} reads its publisher's files. For rows of your own, leave the task out.")
    elif isinstance(data, tuple):
        raise UserError(f"--task {task} takes one --data. Put its files in a folder, and give that.")
    else:
        assert entry.preferences
        made = entry.preferences(Path(data) if data else None, pairs, settings)
    return Split(restyled_all(made.train, settings), restyled_all(made.held_out, settings))


def _warn_of_odd_prompts(train: list[Problem], name: str) -> None:
    different = len({problem.key for problem in train})
    if different < len(train) and train[0].rejected is None:  # a prompt often has several pairs
        warn(f"{name} has {len(train):,} rows but only {different:,} different prompts.")
    bare = [problem for problem in train if not problem.prompt]
    unused = sorted(bare[0].columns.keys() - {"chosen", "rejected"}) if bare else []
    if unused:
        warn(f"{len(bare):,} pairs have no prompt, as in {bare[0].origin}. If it is in {unused}, give --prompt-column.")


def _hold_out_a_tenth(problems: list[Problem], name: str) -> Split:
    stems = _stems(problems)
    prompts = list(dict.fromkeys(stems))
    noun = "prompt" if problems[0].row is None else "distinct row"
    if len(prompts) < 2:
        raise UserError(f"{name} has one {noun}, so none can be held out. Add rows, or give --eval-data.")
    count = min(max(1, len(prompts) // 10), 1000)
    note(f"no --eval-data, so {count:,} of the {len(prompts):,} {noun}s in {name} are held out.")
    return hold_out(problems, stems, set(Random("hold out").sample(prompts, count)))


def check_labels(split: Split) -> None:
    """Before SFT, which skips the completions that are labelled as bad."""
    for problem in split.train + split.held_out:
        if label := problem.unclear_label:
            raise UserError(
                f"{problem.place}: the column {label} may hold a class, or may mark this completion as bad. To train "
                f"on every row, give --label-column none. To skip the bad ones, give --label-column {label}."
            )


def overlap(train: list[Problem], evaluated: list[Problem]) -> int:
    """How many of the evaluated problems are also trained on, as text or as messages."""
    trained = {_wording(problem) for problem in train if problem is not FROM_A_SEED}
    return sum(_wording(problem) in trained for problem in evaluated)


def without_held_out(train: list[Problem], held_out: list[Problem]) -> list[Problem]:
    """Those of one task that no other holds out. Two tasks may put one question into different templates."""

    def wordings(problem: Problem) -> set[str]:
        return {_wording(problem), _wording(replace(problem, prompt=problem.bare_prompt or problem.prompt))}

    taken = {wording for problem in held_out if problem is not FROM_A_SEED for wording in wordings(problem)}
    kept = [problem for problem in train if taken.isdisjoint(wordings(problem))] if taken else train
    if train and not kept:
        raise UserError(
            "other tasks hold out every one of its prompts, so none is left to train on. "
            "A task with the weight 0 holds out all its data, unless it has eval_data."
        )
    return kept


def _wording(problem: Problem) -> str:
    if problem.row is not None or not problem.prompt:
        return problem.key
    said = [message["content"] for message in as_messages(problem.prompt) if message["role"] != "system"]
    return " ".join(" ".join(said).split())


def _stems(problems: list[Problem]) -> list[str]:
    """What to split by. An implicit prompt runs on into words that its answers share, so it joins a shorter one."""
    stems: dict[str, str] = {}
    stem = ""
    for prompt in sorted({str(problem.prompt) for problem in problems if problem.raw and problem.prompt}):
        stem = stems[prompt] = stem if stem and prompt.startswith(stem) and prompt[len(stem)].isspace() else prompt
    return [stems[str(problem.prompt)] if problem.raw and problem.prompt else problem.key for problem in problems]
