"""From --task, --data and --eval-data to a Task."""

from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, Literal

from nanorl.data import folders
from nanorl.data.cells import Row
from nanorl.data.problems import Problem, Task, hold_out
from nanorl.data.python_rows import Data, PythonRows, paths_of
from nanorl.data.reader import as_problems, numbered, restyled_all, rows_of_file
from nanorl.data.settings import TaskSettings
from nanorl.support.console import UserError, note, warn
from nanorl.tasks import environments, generated, gsm8k, sentiment, tldr

_GENERATED = {
    "addition": generated.addition,
    "sorting": generated.sorting,
    "word-problems": generated.word_problems,
    "calculator": generated.long_sums,
}
PREFERENCES = {"sentiment": sentiment.load, "tldr": tldr.load}  # each has pairs, and prompts with demonstrations
NEEDS_A_REWARD_MODEL = (
    "has no gold answers. Train a reward model with --algo reward, and give its folder to --reward. "
    "docs/rlhf.md has the three commands."
)
# What each built-in task sets, unless a recipe or a flag says otherwise.
DEFAULTS: dict[str, dict[str, Any]] = {
    "addition": {"max_new_tokens": 6},
    "sorting": {"max_new_tokens": 32},
    "word-problems": {
        "max_new_tokens": 20,
        "temperature": 0.7,
        "lr": 2e-5,  # at twice this, training every weight can damage the model's arithmetic
        "lr_decay": "linear",
        "steps": 70,
        "eval_every": 35,
        "eval_problems": 200,
        "epochs": 1,
        "mini_batches": 1,
    },
    "calculator": {"max_new_tokens": 40, "tools": ("calculator",)},
    "guess": {"env": "guess"},
    "gsm8k": {"max_new_tokens": 256},
    "sentiment": {"max_new_tokens": 32},
    "tldr": {"max_new_tokens": 53, "max_prompt_tokens": 640},
}


def defaults(task: str | None) -> dict[str, Any]:
    if task and task not in DEFAULTS:
        raise UserError(f"--task {task} is unknown. Choose {', '.join(DEFAULTS)}, or give a file with --data.")
    return DEFAULTS[task] if task else {}


def load_task(
    task: str | None,
    data: Data | None,
    eval_data: Data | None,
    hold_out: bool = True,
    pairs: bool = False,
    settings: TaskSettings | None = None,
) -> Task:
    """Without `hold_out`, lone data is not split: it is all for evaluation. `pairs` are for preference learning."""
    settings = settings or TaskSettings()
    if settings.env and task not in (None, "guess"):
        raise UserError(f"--env makes its own problems, so leave out --task {task}.")
    if task in (None, "guess") and not data and environments.load_maker(settings):
        if eval_data:
            raise UserError("--eval-data needs --data. Without data, an environment is evaluated on fresh seeds.")
        return Task([environments.FROM_A_SEED], [environments.FROM_A_SEED])
    if task in _GENERATED or task in PREFERENCES:
        made = _built_in(str(task), data, pairs, settings)
        if not made.train or not (made.held_out or eval_data):
            raise UserError(f"{data} has too few rows to hold a tenth of them out. Give --task {task} the whole set.")
        if not eval_data:
            return made
        given = read(eval_data, "eval_data", settings)
        if task in PREFERENCES:
            given = [replace(problem, raw=True) for problem in given]
        return _with_held_out(made.train, given)

    data = data or str(gsm8k.download())
    if not hold_out:
        return Task([], read(eval_data, "eval_data", settings) if eval_data else _read_to_evaluate(data, settings))
    eval_data = eval_data or tuple(path for path in paths_of(data) if _has_held_out(path))
    train = read(data, "data", settings)
    name = " and ".join(Path(path).name for path in paths_of(data)) or "data"
    if train[0].row is None:
        _warn_of_odd_prompts(train, name)
    if eval_data:
        return _with_held_out(train, read(eval_data, "eval_data", settings))
    return _hold_out_a_tenth(train, name)


def read(data: Data, role: Literal["data", "eval_data"], settings: TaskSettings) -> list[Problem]:
    """The problems of rows from Python, or of each file and folder in turn. The user is told how each was read."""
    if isinstance(data, PythonRows):
        return _as_problems(numbered(data, role), role, settings)
    problems = []
    paths = [Path(path) for path in paths_of(data)]
    if len(paths) > 1:  # one shard alone is a deliberate sample
        folders.warn_of_missing_shards(paths)
    for path in paths:
        splits = folders.TRAIN if role == "data" else folders.HELD_OUT
        files = folders.files_of(path, splits) if path.is_dir() else [path]
        if not files:
            raise UserError(
                f"{path} holds no {splits[0]}.jsonl, {splits[0]}.parquet or the like. Name the file itself."
            )
        if path.is_dir():
            folders.warn_of_missing_shards(files)
        rows = [row for file in files for row in rows_of_file(file, settings)]  # shards are read as one file
        source = files[0].name if len(files) == 1 else f"{files[0].name} to {files[-1].name}"
        problems += _as_problems(rows, source, settings)
    return problems


def _as_problems(rows: list[Row], source: str, settings: TaskSettings) -> list[Problem]:
    if environments.load_maker(settings):
        return environments.problems_of(rows, source, settings)
    return as_problems(rows, source, settings, show=True)


def _read_to_evaluate(data: Data, settings: TaskSettings) -> list[Problem]:
    """Of a folder, its held-out split if it has one."""
    if isinstance(data, PythonRows):
        return read(data, "data", settings)
    problems = []
    for path in paths_of(data):
        problems += read(path, "eval_data" if _has_held_out(path) else "data", settings)
    return problems


def _has_held_out(path: str) -> bool:
    return Path(path).is_dir() and bool(folders.files_of(Path(path), folders.HELD_OUT))


def _built_in(task: str, data: Data | None, pairs: bool, settings: TaskSettings) -> Task:
    if task in _GENERATED:
        if data:
            raise UserError(f"--task {task} makes its own problems. Give either it or --data.")
        made = _GENERATED[task]()
    elif isinstance(data, PythonRows):
        raise UserError(f"the task {task} reads its publisher's files. For rows of your own, leave the task out.")
    elif isinstance(data, tuple):
        raise UserError(f"--task {task} takes one --data. Put its files in a folder, and give that.")
    else:
        made = PREFERENCES[task](Path(data) if data else None, pairs)
    return Task(restyled_all(made.train, settings), restyled_all(made.held_out, settings))


def _warn_of_odd_prompts(train: list[Problem], name: str) -> None:
    different = len({problem.key for problem in train})
    if different < len(train) and train[0].rejected is None:  # a prompt often has several pairs
        warn(f"{name} has {len(train):,} rows but only {different:,} different prompts.")
    bare = [problem for problem in train if not problem.prompt]
    unused = sorted(bare[0].columns.keys() - {"chosen", "rejected"}) if bare else []
    if unused:
        warn(f"{len(bare):,} pairs have no prompt, as in {bare[0].origin}. If it is in {unused}, give --prompt-column.")


def _hold_out_a_tenth(problems: list[Problem], name: str) -> Task:
    stems = _stems(problems)
    prompts = list(dict.fromkeys(stems))
    noun = "prompt" if problems[0].row is None else "distinct row"
    if len(prompts) < 2:
        raise UserError(f"{name} has one {noun}, so none can be held out. Add rows, or give --eval-data.")
    count = min(max(1, len(prompts) // 10), 1000)
    note(f"no --eval-data, so {count:,} of the {len(prompts):,} {noun}s in {name} are held out.")
    return hold_out(problems, stems, set(Random("hold out").sample(prompts, count)))


def _with_held_out(train: list[Problem], held_out: list[Problem]) -> Task:
    prompts = {problem.key for problem in train}
    overlap = sum(problem.key in prompts for problem in held_out)
    if overlap:
        warn(f"{overlap:,} of {len(held_out):,} evaluation prompts are also in training, so they are not held out.")
    return Task(train, held_out)


def _stems(problems: list[Problem]) -> list[str]:
    """What to split by. An implicit prompt runs on into words that its answers share, so it joins a shorter one."""
    stems: dict[str, str] = {}
    stem = ""
    for prompt in sorted({str(problem.prompt) for problem in problems if problem.raw and problem.prompt}):
        stem = stems[prompt] = stem if stem and prompt.startswith(stem) and prompt[len(stem)].isspace() else prompt
    return [stems[str(problem.prompt)] if problem.raw and problem.prompt else problem.key for problem in problems]
