"""Reward functions, in TRL's shape, f(prompts, completions, **columns) -> a number or None for each row, or verl's."""

import functools
import math
import numbers
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanorl.rollouts import MAX_REWARD
from nanorl.support import guest
from nanorl.support.console import UserError, brief, warn
from nanorl.support.settings import as_items, path_text
from nanorl.support.user_code import awaited, describe, import_function, name_of
from nanorl.tasks import verl_rewards
from nanorl.tasks.built_in_rewards import BUILT_IN
from nanorl.tasks.reward_arguments import ARGUMENTS, Arguments, accepted, needs_our_completions, required, taken
from nanorl.tasks.reward_model import RewardModel

# What code raises when it takes text for a list of messages, or the other way round.
_SIGNS_OF_THE_WRONG_FORM = (TypeError, AttributeError, LookupError, ValueError, AssertionError)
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

    @property
    def _is_ours(self) -> bool:
        return self.function in BUILT_IN.values() or isinstance(self.function, RewardModel)

    def check_arguments(self, columns: Collection[str]) -> None:
        verl_names = verl_rewards.shape_of(self.function)
        for name in required(self.function):
            if verl_names and name not in verl_names:
                raise UserError(
                    f"the reward {self.name} needs {name!r}. In verl's shape, it can have {', '.join(verl_names)}."
                )
            if not verl_names and name not in (*ARGUMENTS, *columns):
                raise UserError(
                    f"the reward {self.name} needs the argument {name!r}, which the data lacks. "
                    f"It can have the columns {sorted(columns)}, and {', '.join(ARGUMENTS)}. "
                    f"--reward-arg {name}=COLUMN gives it one under that name."
                )
        has_no_truth = not {"answer", "ground_truth", "reward_model"} & set(columns)
        if has_no_truth and verl_names and taken(self.function, ("ground_truth", "ground_truths")):
            warn(f"the reward {self.name} gets None as every ground truth. Name their column with --answer-column.")
        if not verl_names and not self._is_ours:
            self._warn_of_shared_names(columns)

    def _warn_of_shared_names(self, columns: Collection[str]) -> None:
        for name in taken(self.function, [name for name in ARGUMENTS if name in columns]):
            if name == "completions" and needs_our_completions(self.function):
                warn(
                    f"the reward {self.name} gets the model's answers as completions, and not the data's column of "
                    "that name. --reward-arg NAME=completions gives it the column too."
                )
            else:
                warn(f"the reward {self.name} gets the data's column {name}, in place of nanorl's own {name}.")

    def __call__(self, arguments: Arguments) -> list[float | None]:
        origins = arguments.origins
        try:
            result = guest.call(f"the reward {self.name}", functools.partial(self._result, arguments))
        except guest.Failed as failure:
            raise UserError(
                f"the reward {self.name} raised {describe(failure.error)}. The first of its {len(origins)} "
                f"completions is for {origins[0]}.{self._about_the_form(failure.error, arguments)}"
            ) from failure.error
        if not isinstance(result, list | tuple) or len(result) != len(origins):
            raise UserError(
                f"the reward {self.name} must return a list of {len(origins)} values, one for each completion, "
                f"but returned {brief(result)}. The first completion is for {origins[0]}."
            )
        return [self._number(value, origin) for value, origin in zip(result, origins, strict=True)]

    def _result(self, arguments: Arguments) -> Any:
        if self._is_ours:
            result = self.function(**accepted(self.function, arguments.ours))
        elif verl_rewards.shape_of(self.function):
            result = verl_rewards.call(self.function, arguments)
        else:
            result = awaited(self.function(**arguments.for_user(self.function)))
        return result.tolist() if hasattr(result, "tolist") else result

    def _about_the_form(self, error: BaseException, arguments: Arguments) -> str:
        """The flag that changes the form of its prompts and completions, if that might help."""
        has_trls_shape = not self._is_ours and not verl_rewards.shape_of(self.function)
        reads_them = has_trls_shape and taken(self.function, arguments.reshaped)
        if not reads_them or not isinstance(error, _SIGNS_OF_THE_WRONG_FORM):
            return ""
        if isinstance(arguments.reshaped["completions"][0], str):
            return " It got them as strings. If it expects lists of messages, give --reward-input messages."
        return " It got them as lists of messages. If it expects strings, give --reward-input text."

    def _number(self, value: Any, origin: str) -> float | None:
        if value is None:
            return None
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = math.nan
        if not abs(number) < MAX_REWARD:  # NaN too
            raise UserError(
                f"the reward {self.name} returned {brief(value)} for {origin}. "
                f"Return a finite number within ±{MAX_REWARD:g}, or None where the reward does not apply."
            )
        return number


def load_rewards(specs: Collection[RewardSpec]) -> list[Reward]:
    rewards: list[Reward] = []
    for spec in specs:
        name, function, weight = _load(spec)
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
