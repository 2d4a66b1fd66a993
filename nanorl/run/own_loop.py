"""What a training loop of your own starts from: rows, a tiny model, and a source of batches."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanorl.collect import Source
from nanorl.data.problems import FROM_A_SEED, Problem, Split
from nanorl.data.python_rows import path_or_rows
from nanorl.data.settings import TaskSettings
from nanorl.drawing import Sampling
from nanorl.hyperparameters import Hyperparameters
from nanorl.losses import Algorithm
from nanorl.pretrained import Pretrained
from nanorl.run import tiny
from nanorl.run.algorithms import load_algorithm, unused_settings
from nanorl.run.assembly import Assembly, assemble, load_work
from nanorl.run.plan import Plan
from nanorl.run.policy import Policy
from nanorl.run.prompting import announce, prompting_in
from nanorl.support.console import UserError
from nanorl.support.given import given
from nanorl.support.settings import checked, defaults_of
from nanorl.tasks import catalog, loading
from nanorl.tasks.hosting import load_maker
from nanorl.tasks.rewards import reward_specs

Data = str | os.PathLike[str] | Iterable[Any]  # whatever Config's `data` takes
Rows = list[dict[str, Any]]


def task_rows(task: str) -> tuple[Rows, Rows]:
    """A built-in task's training rows and held-out rows. Each has a `prompt`, an `answer` and a `completion`."""
    if catalog.entry(task).game:  # it refuses an unknown name
        raise UserError(f"{task} is a game, and has no rows. Give make_source env={task!r}.")
    loaded = loading.load_split(task, None, None, TaskSettings())
    return [_row(problem) for problem in loaded.train], [_row(problem) for problem in loaded.held_out]


def _row(problem: Problem) -> dict[str, Any]:
    return {"prompt": problem.prompt, "answer": problem.answer, "completion": problem.demonstration}


def tiny_model(data: Data | None = None, *, accuracy: float = 0.2, seed: int = 0) -> Policy:
    """train.py's default model, on the CPU. It imitates the answers in `data` until it gets `accuracy` of them right.

    Without data, its weights stay random.
    """
    folder = Path(tempfile.mkdtemp())
    blank = tiny.create(folder)
    examples = []
    if data is not None and accuracy:
        problems = loading.read(path_or_rows("data", data), "data", TaskSettings())
        examples = tiny.demonstrations(problems, blank.tokenizer)
        if not examples:
            raise UserError("the data has no completion or answer column to warm the tiny model up on.")
    tiny.warm_up(blank, examples, accuracy if examples else 0.0, seed, folder / "start")
    start = Pretrained(folder / "start")
    weakref.finalize(start, shutil.rmtree, folder, ignore_errors=True)  # until then, `save` copies files from it
    return Policy(start, start.load())


def make_source(
    policy: Policy,
    data: Data | None = None,
    reward: Any = (),
    hp: Hyperparameters | None = None,
    *,
    algo: str | Algorithm,
    seed: int = 0,
    max_prompt_tokens: int | None = None,
    max_answer_tokens: int | None = None,
    **task_settings: Any,
) -> Source:
    """An endless supply of batches for `algo`: call `.collect(policy.model)` for each.

    `data` and `reward` are as in Config, but nothing is held out. So are the `task_settings`, such as `tools`
    or `env`. An environment needs no data.
    """
    algorithm = load_algorithm(algo)
    misplaced = task_settings.keys() & defaults_of(Hyperparameters).keys()
    if misplaced:
        name = min(misplaced)
        raise UserError(f"{name} belongs in hp, which the trainer shares: nanorl.Hyperparameters({name}=...).")
    if algorithm.source == "pairs" and hp:  # as in Config
        max_answer_tokens = max_answer_tokens or given(hp).get("max_new_tokens")
    hp = algorithm.with_defaults(hp or Hyperparameters())
    inherited = policy.inheritance.prompting(dict.fromkeys(unused_settings(algo)) | task_settings)
    announce("the policy", inherited)
    settings = TaskSettings(**inherited, **checked(TaskSettings, task_settings))
    if data is None and load_maker(settings):
        problems = [FROM_A_SEED]
    else:
        problems = loading.read(path_or_rows("data", data), "data", settings)
    work = load_work(settings, Split(problems, []), reward_specs("reward", reward), algorithm)
    assembly = assemble(
        work,
        policy.pretrained,
        policy.device,
        Sampling(max_new_tokens=hp.max_new_tokens, temperature=hp.temperature),
        dtype=policy.dtype,
        max_prompt_tokens=max_prompt_tokens or math.inf,
        max_answer_tokens=max_answer_tokens,
        micro_batch_tokens=hp.micro_batch_tokens,
    )
    policy.saved_settings = prompting_in(vars(settings))
    return source_of(assembly, hp, seed)


def source_of(assembly: Assembly | Plan, hp: Hyperparameters, seed: int) -> Source:
    """With what a user's loop or algorithm may want to know of the data."""
    names = [reward.name for reward in assembly.task.rewards.functions]
    return replace(assembly.source(hp, seed), dataset=assembly.task.problems, reward_names=names)
