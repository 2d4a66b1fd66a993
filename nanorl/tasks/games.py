"""Calling a user's environment as Gymnasium does, and checking what it returns. env.py turns that into tokens."""

import functools
import math
import numbers
import time
from collections.abc import Mapping
from typing import Any

from nanorl.collect import Question
from nanorl.data.messages import text_or_messages
from nanorl.pretrained.tokenizer import Prompt
from nanorl.support.console import brief
from nanorl.tasks.hosting import Host, Maker, Turn
from nanorl.tasks.reward_arguments import accepted, own_copy, taken


class Game(Host):
    """Gymnasium's interface, for the problem of one question. What the user's object returns is checked."""

    def __init__(self, maker: Maker, question: Question) -> None:
        super().__init__(maker, question)
        self._turns: list[Turn] = []
        self.record.turns = self._turns
        self.record.total_reward = self._total_reward

    def _total_reward(self) -> float:
        return math.fsum(turn.reward for turn in self._turns)

    def reset(self) -> Prompt:
        env, row = self.open(), self.question.problem.row
        if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
            raise self.error(f"{brief(env)} needs the methods reset and step. See docs/environments.md")
        arguments: dict[str, Any] = {"seed": self.question.seed}
        if row is not None:
            if not taken(env.reset, ["options"]):
                raise self.error("each row of --data goes to reset as `options`, which it does not take")
            arguments["options"] = own_copy(row)
        arguments = accepted(env.reset, arguments)
        if "seed" not in arguments:
            self.maker.warn_once("seed", f"reset of {self.maker.name} takes no seed, so a group's problems may differ.")

        result = self.call("reset", functools.partial(env.reset, **arguments))
        observation, info = self._unpacked("reset", result, "observation, info")
        if isinstance(observation, list):
            observation = text_or_messages(observation, self.name)
        if not observation or not isinstance(observation, str | list):
            raise self.error(f"the first observation must be some text, or messages, and not {brief(observation)}")
        self._note_numbers(info)
        self.record.prompt = observation
        return observation

    def step(self, action: str) -> tuple[str, float, bool, bool]:
        began = time.perf_counter()
        result = self.call("step", lambda: self.record.instance.step(action))
        self.maker.note_step(time.perf_counter() - began)
        names = "observation, reward, terminated, truncated, info"
        observation, reward, terminated, truncated, info = self._unpacked("step", result, names)
        if not (_is_number(reward) and abs(reward) < 1e30):
            raise self.error(f"a reward must be a finite number, and not {brief(reward)}")
        if not all(_is_number(flag) and flag in (0, 1) for flag in (terminated, truncated)):
            raise self.error(f"terminated and truncated must be true or false, and not {brief(result[2:4])}")
        if observation is None and (terminated or truncated):  # nobody will read it
            observation = ""
        if not isinstance(observation, str):
            raise self.error(f"an observation must be text, and not {brief(observation)}")
        observation = observation.encode(errors="replace").decode()  # half of a surrogate pair cannot be tokenized
        self._note_numbers(info)
        self._turns.append(Turn(action, observation, float(reward)))
        return observation, float(reward), bool(terminated), bool(truncated)

    def _unpacked(self, method: str, result: Any, names: str) -> tuple[Any, ...]:
        is_whole = isinstance(result, tuple | list) and len(result) == len(names.split())
        if not (is_whole and isinstance(result[-1], Mapping)):
            raise self.error(f"{method} must return ({names}), where info is a dict. It returned {brief(result)}")
        return tuple(result)

    def _note_numbers(self, info: Mapping[Any, Any]) -> None:
        for name, value in info.items():
            if _is_number(value) and abs(value) < math.inf:
                self.record.info[str(name)] = float(value)


def _is_number(value: Any) -> bool:
    """Python's, numpy's or torch's."""
    return isinstance(value.item() if getattr(value, "ndim", None) == 0 else value, (int, float, numbers.Real))
