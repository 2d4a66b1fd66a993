"""Reward functions, in TRL's shape: f(prompts, completions, **columns) -> one number or None for each row."""

import inspect
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanorl.console import UserError
from nanorl.tasks.answers import is_correct
from nanorl.tasks.reward_model import RewardModel
from nanorl.user_code import describe, import_file

# What every reward function may ask for, besides the columns of the data.
ARGUMENTS = ("prompts", "completions", "completion_ids", "finished", "gold", "trainer_state", "log_metric", "log_extra")


def answer(completions: list[Any], gold: list[str | None], finished: list[bool]) -> list[float | None]:
    """1 for the gold answer. A completion that was cut off has not given one: "12" may have become "123"."""
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    return [
        None if expected is None else float(ended and is_correct(text, expected))
        for text, expected, ended in zip(texts, gold, finished, strict=True)
    ]


_BUILT_IN = {"answer": answer}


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
    if source not in _BUILT_IN and not file.endswith(".py") and Path(source).expanduser().is_dir():
        return source, "", number
    if not (file.endswith(".py") if file else name in _BUILT_IN):
        raise UserError(
            f"--reward {spec}: expected {', '.join(_BUILT_IN)}, file.py:function or the folder of a reward model, "
            "with an optional @weight."
        )
    return file, name, number


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float = 1.0

    def check_arguments(self, columns: Collection[str]) -> None:
        for name, parameter in inspect.signature(self.function).parameters.items():
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.default is parameter.empty and not variadic and name not in (*ARGUMENTS, *columns):
                raise UserError(
                    f"the reward {self.name} needs the argument {name!r}, which the data lacks. "
                    f"It can have the columns {sorted(columns)}, and {', '.join(ARGUMENTS)}."
                )

    def __call__(self, arguments: dict[str, Any], origins: list[str]) -> list[float | None]:
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        try:
            result = self.function(**{name: x for name, x in arguments.items() if takes_all or name in parameters})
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
                f"but returned {result!r:.80}. The first completion is for {origins[0]}."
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
                f"the reward {self.name} returned {value!r:.80} for {origin}. "
                "Return a finite number, or None where the reward does not apply."
            )
        return number


def load_rewards(specs: Collection[str]) -> list[Reward]:
    rewards: list[Reward] = []
    for spec in specs:
        file, name, weight = parse(spec)
        function: Any
        if name:
            function = getattr(import_file(Path(file)), name, None) if file else _BUILT_IN[name]
        else:
            name, function = "model", RewardModel(file)
        if not callable(function):
            raise UserError(f"--reward {spec}: {file} has no function {name!r}.")
        taken = {reward.name for reward in rewards}
        rewards.append(Reward(f"{name}_{len(rewards) + 1}" if name in taken else name, function, weight))
    return rewards


def reward_models(rewards: Collection[Reward]) -> list[RewardModel]:
    return [reward.function for reward in rewards if isinstance(reward.function, RewardModel)]
