"""nanorl.evaluate: a model's figures on held-out problems. sample.py prints what is measured here."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from nanorl.collect import play_and_score
from nanorl.data.problems import FROM_A_SEED, Split
from nanorl.data.python_rows import Data, path_or_rows
from nanorl.drawing import Sampling
from nanorl.model import Transformer
from nanorl.pretrained import open_model
from nanorl.rollouts import Episode
from nanorl.run import hardware
from nanorl.run.assembly import Assembly, Work, assemble, load_work
from nanorl.run.hardware import Dtype
from nanorl.run.measure import default_measure, fitting_task, own_problems, run_on_like_problems
from nanorl.run.policy import GenerateSettings, Policy
from nanorl.run.prompting import PROMPTING, Inheritance, announce
from nanorl.support.clock import Clock
from nanorl.support.console import note
from nanorl.support.given import RemembersGiven, given
from nanorl.support.settings import checked, checked_as_flags, defaults_of, path_text, setting
from nanorl.tasks import catalog
from nanorl.tasks.evaluation import combined, summarise
from nanorl.tasks.loading import load_split, some_of
from nanorl.tasks.rewards import reward_specs

_ANNOUNCED = (*PROMPTING, "temperature", "max_new_tokens", "samples", "seed", "reward", "env")
_SEEDS = 100  # an environment's problems, without --eval-problems


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(GenerateSettings, RemembersGiven):
    task: str | None = setting(
        None, f"evaluate on a task of the model's run, or on {', '.join(catalog.TASKS)}", path_text
    )
    data: Data | None = setting(None, "evaluate on this file's rows, or this folder's test.*; repeatable", path_or_rows)
    reward: tuple[str, ...] = setting(
        (), "as in training; repeatable. With a prompt, the best of --samples is shown", reward_specs
    )
    eval_problems: int | None = setting(None, "evaluate on at most this many distinct problems", least=1)
    max_prompt_tokens: int | None = setting(
        None, "longer problems are skipped; without it, those that cannot fit", least=1
    )
    dtype: Dtype = setting("auto", "of the weights")
    device: str = setting("auto", "auto, cpu, cuda, cuda:N or mps; auto is cuda or cpu")


Settings = TypeVar("Settings", bound=EvaluateSettings)


def evaluate(model: str | os.PathLike[str] | Policy, **settings: Any) -> dict[str, float]:
    """What `sample.py --json` prints. The settings are its flags, and may be Python objects, as in a Config."""
    chosen = EvaluateSettings(**checked(EvaluateSettings, settings))
    with hardware.out_of_memory_says("Lower sampler_rows or max_new_tokens."):
        figures, _ = measure(*prepare(model if isinstance(model, Policy) else path_text("model", model), chosen))
    return figures


def prepare(model: str | Policy, config: Settings) -> tuple[Transformer, Assembly, Settings]:
    """The model, the problems, and the settings with the model's defaults: it is measured as its run measured it."""
    inheritance = fitting_task(model.inheritance if isinstance(model, Policy) else Inheritance.of(model), given(config))
    config = replace(config, **own_problems(inheritance, given(config)))
    chosen, usual = given(config), defaults_of(EvaluateSettings)
    run = run_on_like_problems(inheritance, chosen)
    defaults = checked_as_flags(EvaluateSettings, default_measure(inheritance, run, chosen))
    unusual = {key: value for key, value in defaults.items() if key in _ANNOUNCED and value != usual[key]}
    announce("the policy" if isinstance(model, Policy) else model, unusual)
    config = replace(config, **defaults)
    catalog.check_has_reward(config.task, bool(config.reward))
    was_split = bool(run and run["weight"] and config.data and not run["eval_data"]) and "eval_problems" not in chosen
    if was_split:
        note(
            "the run trained on this data, so only its held-out rows count. To mix in the others, give --eval-problems."
        )
    problems = load_split(config.task, config.data, None, config, hold_out=was_split).held_out
    count = config.eval_problems or (_SEEDS if problems == [FROM_A_SEED] else len(problems))
    problems = some_of(problems, count, with_copies="eval_problems" in chosen)  # a run counts rows
    work = load_work(config, Split(problems, []), config.reward)
    return *load_and_assemble(config, model, work, config.sampling(256), config.max_prompt_tokens or math.inf), config


def measure(model: Transformer, assembly: Assembly, config: EvaluateSettings) -> tuple[dict[str, float], list[Episode]]:
    figures, episodes = {}, []
    for task in assembly.task.sets():
        played = play_and_score(model, task, task.groups(config.seed), config.samples, assembly.sampling, 0, Clock())
        task.charge_cut_off(played)
        figures[task.name] = summarise(played)
        episodes += played
    return combined(figures, {name: own["problems"] for name, own in figures.items()}), episodes


def load_and_assemble(
    config: EvaluateSettings, model: str | Policy, work: Work, sampling: Sampling, max_prompt_tokens: float | None
) -> tuple[Transformer, Assembly]:
    pretrained = model.pretrained if isinstance(model, Policy) else open_model(model)
    assembly = assemble(
        work,
        pretrained,
        model.device if isinstance(model, Policy) else hardware.choose_device(config.device, pretrained.arch),
        sampling,
        dtype=model.dtype if isinstance(model, Policy) else config.dtype,
        max_prompt_tokens=max_prompt_tokens,
        sampler_rows=config.sampler_rows,
    )
    return model._merged() if isinstance(model, Policy) else pretrained.load(assembly.dtype, assembly.device), assembly
