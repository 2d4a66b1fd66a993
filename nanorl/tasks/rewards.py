"""Reward functions, in TRL's shape, f(prompts, completions, **columns) -> a number or None for each row, or verl's."""

import inspect
import math
import numbers
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanorl.support.console import UserError, brief
from nanorl.support.settings import as_items, path_text
from nanorl.support.user_code import awaited, describe, import_function, name_of
from nanorl.tasks.built_in_rewards import BUILT_IN
from nanorl.tasks.reward_model import RewardModel

# What every reward function may ask for, besides the columns of the data.
ARGUMENTS = (
    *("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"),  # TRL's
    *("finished", "gold", "transcript", "last_turn", "turns", "max_new_tokens"),
)
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
RewardSpec = str | tuple[Callable[..., Any], float]  # as the flag has it, or a function with its weight


def reward_specs(name: str, value: Any) -> tuple[RewardSpec, ...]:
    """The check of the reward setting. Each item is a text or a function, alone or in a pair with its weight."""
    specs: list[RewardSpec] = []
    for item in [value] if _is_weighted(value) else as_items(value):
        reward, weight = item if _is_weighted(item) else (item, None)
        if weight is not None and not math.isfinite(weight):
            raise UserError(f"the weight of a reward must be a finite number, not {weight}.")
        if callable(reward):
            specs.append((reward, 1.0 if weight is None else float(weight)))
        elif isinstance(reward, str | os.PathLike):
            text = path_text(name, reward)
            specs.append(text if weight is None else f"{text}@{weight}")
        else:
            raise UserError(f"a reward must be a name, a function, or a pair (reward, weight), not {brief(item)}.")
    return tuple(specs)


def _is_weighted(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], numbers.Real)


def parse(spec: str) -> tuple[str, str, float]:
    """ "file.py:function@0.5" -> (file, function, weight). A built-in has no file, and a folder no function."""
    source, at, weight = spec.rpartition("@")
    if not at or any(sign in weight for sign in ":/\\"):  # an @ in the path
        source, weight = spec, "1"
    try:
        number = float(weight)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"--reward {spec}: the weight after @ must be a number, as in answer@0.5.")
    file, _, name = source.rpartition(":")
    if source not in BUILT_IN and not file.endswith(".py") and Path(source).expanduser().is_dir():
        return source, "", number
    if not (re.fullmatch(r".*\.py|[^\W\d][\w.]+", file) if file else name in BUILT_IN):
        raise UserError(
            f"--reward {spec}: expected {', '.join(BUILT_IN)}, file.py:function, module:function or the folder "
            "of a reward model, with an optional @weight."
        )
    return file, name, number


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float = 1.0

    def check_arguments(self, columns: Collection[str]) -> None:
        for name in _required(self.function):
            if name not in (*ARGUMENTS, *columns):
                raise UserError(
                    f"the reward {self.name} needs the argument {name!r}, which the data lacks. "
                    f"It can have the columns {sorted(columns)}, and {', '.join(ARGUMENTS)}. "
                    f"--reward-arg {name}=COLUMN gives it one under that name."
                )

    def __call__(self, arguments: dict[str, Any], origins: list[str]) -> list[float | None]:
        try:
            result = awaited(self.function(**_accepted(self.function, arguments)))
        except Exception as error:
            form = "strings" if isinstance(arguments["completions"][0], str) else "lists of messages"
            raise UserError(
                f"the reward {self.name} raised {describe(error)}. It was given {len(origins)} completions "
                f"as {form}; the first is for {origins[0]}."
            ) from error
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != len(origins):
            raise UserError(
                f"the reward {self.name} must return a list of {len(origins)} values, one for each completion, "
                f"but returned {brief(result)}. The first completion is for {origins[0]}."
            )
        return [self._number(value, origin) for value, origin in zip(result, origins, strict=True)]

    def _number(self, value: Any, origin: str) -> float | None:
        if value is None:
            return None
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not abs(number) < 1e30:  # NaN, or too large for float32 to add up
            raise UserError(
                f"the reward {self.name} returned {brief(value)} for {origin}. "
                "Return a finite number, or None where the reward does not apply."
            )
        return number


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _from_verl(name: str, compute_score: Callable[..., Any]) -> Callable[..., Any]:
    """verl calls a function for each row, with text. It may return a dict, whose other keys are logged."""
    for argument in _required(compute_score):
        if argument not in _VERL:
            raise UserError(f"the reward {name} needs {argument!r}. In verl's shape, it can have {', '.join(_VERL)}.")

    def reward(transcript: list[str], gold: list[Any], turns: list[int], **others: Any) -> list[Any]:
        def call(row: int) -> Any:
            source, truth, extra = (
                others[c][row] if c in others else None for c in ("data_source", "reward_model", "extra_info")
            )
            listed = others.get("ground_truth", others["answer"])[row]
            truth = truth.get("ground_truth", gold[row]) if isinstance(truth, dict) else gold[row] or listed
            messages = {"num_turns": 2 * turns[row]}  # verl counts the prompt and each reply as turns too
            values = (source, transcript[row], truth, (extra if isinstance(extra, dict) else {}) | messages)
            return compute_score(**_accepted(compute_score, dict(zip(_VERL, values, strict=True))))

        results = awaited([call(row) for row in range(len(transcript))])
        details = [result if isinstance(result, dict) else {"score": result} for result in results]
        for key in dict.fromkeys(key for detail in details for key in detail if key != "score"):
            others["log_extra"](key, [detail.get(key) for detail in details], also_metric=True)
        return [detail.get("score", detail) for detail in details]

    return reward


def load_rewards(specs: Collection[RewardSpec]) -> list[Reward]:
    rewards: list[Reward] = []
    for spec in specs:
        name, function, weight = _load(spec)
        if "solution_str" in inspect.signature(function).parameters:
            function = _from_verl(name, function)
        if any(reward.name == name for reward in rewards):
            name = f"{name}_{len(rewards) + 1}"
        rewards.append(Reward(name, function, weight))
    return rewards


def _load(spec: RewardSpec) -> tuple[str, Callable[..., Any], float]:
    if not isinstance(spec, str):
        function, weight = spec
        return name_of(function), function, weight
    file, name, weight = parse(spec)
    if not name:
        return "model", RewardModel(file), weight
    found: Any = import_function(file, name) if file else BUILT_IN[name]
    return name, found, weight


def reward_models(rewards: Collection[Reward]) -> list[RewardModel]:
    return [reward.function for reward in rewards if isinstance(reward.function, RewardModel)]
