"""What a training loop of your own starts from: rows, a tiny model, and a source of batches."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nanorl.collect import SOURCES, Source
from nanorl.data.problems import Problem
from nanorl.data.python_rows import path_or_rows
from nanorl.data.settings import TaskSettings
from nanorl.hyperparameters import Hyperparameters
from nanorl.losses import Algorithm
from nanorl.pretrained import Pretrained
from nanorl.run import setup, tiny
from nanorl.run.algorithms import load_algorithm
from nanorl.run.policy import Policy
from nanorl.sampler import Sampling
from nanorl.support.console import UserError, warn
from nanorl.support.declarations import warn_if_source_is_presumed
from nanorl.support.settings import checked, defaults_of
from nanorl.tasks import catalog
from nanorl.tasks.environments import FROM_A_SEED, load_maker
from nanorl.tasks.questions import encode
from nanorl.tasks.rewards import reward_specs
from nanorl.tasks.scoring import Scorer
from nanorl.tools.functions import load_tools

Data = str | os.PathLike[str] | Iterable[Any]  # whatever Config's `data` takes
Rows = list[dict[str, Any]]


def task_rows(task: str) -> tuple[Rows, Rows]:
    """A built-in task's training rows and held-out rows. Each has a `prompt`, an `answer` and a `completion`."""
    if "env" in catalog.defaults(task):  # it refuses an unknown name
        raise UserError(f"{task} is a game, and has no rows. Give make_source env={task!r}.")
    loaded = catalog.load_task(task, None, None)
    return [_row(problem) for problem in loaded.train], [_row(problem) for problem in loaded.held_out]


def _row(problem: Problem) -> dict[str, Any]:
    return {"prompt": problem.prompt, "answer": problem.answer, "completion": problem.demonstration}


def tiny_model(data: Data | None = None, *, accuracy: float = 0.2, seed: int = 0) -> Policy:
    """train.py's default model, on the CPU. It imitates the answers in `data` until it gets `accuracy` of them right.

    Without data, its weights stay random.
    """
    folder = Path(tempfile.mkdtemp())
    blank = tiny.create(folder)
    questions = []
    if data is not None and accuracy:
        problems = catalog.read(path_or_rows("data", data), "data", TaskSettings())
        posed = encode(problems, blank.tokenizer, raw=True, limit=blank.arch.context)
        questions = tiny.with_demonstrations(posed, blank.tokenizer)
        if not questions:
            raise UserError("the data has no completion or answer column to warm the tiny model up on.")
    _, reached = tiny.warm_up(blank, questions, accuracy, seed, folder / "start")
    if questions and reached < accuracy:
        warn("this task is beyond the tiny model, which will learn little. Load a pretrained one.")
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
    max_prompt_tokens: int = 512,
    **task_settings: Any,
) -> Source:
    """An endless supply of batches for `algo`: call `.collect(policy.model)` for each.

    `data` and `reward` are as in Config, but nothing is held out. So are the `task_settings`, such as `tools`
    or `env`. An environment needs no data.
    """
    algorithm = load_algorithm(algo)
    warn_if_source_is_presumed(algorithm)
    misplaced = task_settings.keys() & defaults_of(Hyperparameters).keys()
    if misplaced:
        name = min(misplaced)
        raise UserError(f"{name} belongs in hp, which the trainer shares: nanorl.Hyperparameters({name}=...).")
    hp = hp or Hyperparameters()
    checked(Hyperparameters, {name: getattr(hp, name) for name in defaults_of(Hyperparameters)})
    hp = algorithm.with_defaults(hp)
    settings = TaskSettings(**checked(TaskSettings, task_settings))
    if data is None and load_maker(settings):
        problems = [FROM_A_SEED]
    else:
        problems = catalog.read(path_or_rows("data", data), "data", settings)
    specs, samples = reward_specs("reward", reward), algorithm.source == "samples"
    scorer = Scorer.of(specs, settings, problems, needed=samples, has_teacher=algorithm.teacher)

    sampling = Sampling(max_new_tokens=hp.max_new_tokens, temperature=hp.temperature)
    collector = setup.make_collector(policy.tokenizer, settings, scorer, load_tools(settings), sampling)
    questions = setup.make_questions(
        problems,
        collector,
        policy.model.arch,
        algorithm,
        raw=setup.is_raw(settings, algorithm, problems),
        max_prompt_tokens=max_prompt_tokens,
        all_turns=settings.all_turns,
    )
    setup.limit_rows(collector, questions, policy.model.arch, policy.device, policy.dtype)
    setup.load_reward_models(scorer, "auto", policy.device, settings.unfinished_score, hp.micro_batch_tokens)
    return SOURCES[algorithm.source](questions, algorithm, hp, collector, policy.device, seed)
