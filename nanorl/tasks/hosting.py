"""One episode of the user's environment: calling it, checking what it returns, and keeping a record.

env.py has what the policy sees of it. Whatever goes wrong here names the environment and the seed.
"""

import inspect
import math
import numbers
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nanorl.collect import Question
from nanorl.pretrained.tokenizer import Prompt
from nanorl.support.console import TrainingStopped, UserError, brief, printable, warn
from nanorl.support.guest import Failed
from nanorl.support.user_code import awaited, describe
from nanorl.support.worker import Worker
from nanorl.tasks.messages import text_or_messages
from nanorl.tasks.reward_arguments import accepted, own_copy, taken


class Turn(NamedTuple):
    action: str
    observation: str
    reward: float


@dataclass
class Record:
    """What the rewards and the logs get to know of an episode."""

    seed: int
    prompt: Prompt = ""
    turns: list[Turn] | None = None  # None for a class of tools, whose episodes have calls instead
    info: dict[str, float] = field(default_factory=dict)  # the last value of each number in `info`
    instance: Any = None  # the user's object

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"instance": None}  # it stays on its rank, and may be impossible to send


@dataclass
class Maker:
    """The user's class or function, and what all of its episodes share."""

    name: str
    make: Callable[[], Any]
    seconds: float  # the longest that a call may take
    has_tools: bool = False  # it is a class of tools, and not in Gymnasium's shape
    is_ours: bool = False
    delay: float = 0.0  # seconds by which its recent steps have held the sampler up
    has_warned: bool = False

    @property
    def is_slow(self) -> bool:
        """Quick steps are waited for. The batches, and with them the rounding, then repeat exactly."""
        return self.delay > 0.5

    def note_step(self, seconds: float) -> None:
        """Each step may take 2 ms. One long step, such as a first one that imports something, is not enough."""
        self.delay = min(max(self.delay + min(seconds, 0.3) - 0.002, 0.0), 1.0)

    def instance(self, seed: int) -> Any:
        """An environment that draws from a global generator then still sets a whole group the same problem."""
        random.seed(seed)
        np.random.seed(seed)
        return self.make()

    def episode_name(self, question: Question) -> str:
        row = f" and {question.problem.origin}" if question.problem.row is not None else ""
        return f"the environment {self.name}, with the seed {question.seed}{row}"


class Hosted:
    """Gymnasium's interface, for the problem of one question."""

    def __init__(self, maker: Maker, question: Question) -> None:
        self.maker = maker
        self.question = question
        self._turns: list[Turn] = []
        self.record = Record(question.seed, turns=self._turns)
        self._worker: Worker | None = None

    def reset(self) -> Prompt:
        self._worker = None if self.maker.is_ours else Worker()
        self._call("making it", self._make)
        env, row = self.record.instance, self.question.problem.row
        if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
            raise self._error(f"{brief(env)} needs the methods reset and step. See docs/environments.md")
        arguments: dict[str, Any] = {"seed": self.question.seed}
        if row is not None:
            if not taken(env.reset, ["options"]):
                raise self._error("each row of --data goes to reset as `options`, which it does not take")
            arguments["options"] = own_copy(row)

        result = self._call("reset", lambda: env.reset(**accepted(env.reset, arguments)))
        observation, info = self._unpacked("reset", result, "observation, info")
        if isinstance(observation, list):
            observation = text_or_messages(observation, self.maker.episode_name(self.question))
        if not observation or not isinstance(observation, str | list):
            raise self._error(f"the first observation must be some text, or messages, and not {brief(observation)}")
        self._note_numbers(info)
        self.record.prompt = observation
        return observation

    def step(self, action: str) -> tuple[str, float, bool, bool]:
        began = time.perf_counter()
        result = self._call("step", lambda: self.record.instance.step(action))
        self.maker.note_step(time.perf_counter() - began)
        names = "observation, reward, terminated, truncated, info"
        observation, reward, terminated, truncated, info = self._unpacked("step", result, names)
        if not (_is_number(reward) and abs(reward) < 1e30):
            raise self._error(f"a reward must be a finite number, and not {brief(reward)}")
        if not all(_is_number(flag) and flag in (0, 1) for flag in (terminated, truncated)):
            raise self._error(f"terminated and truncated must be true or false, and not {brief(result[2:4])}")
        if observation is None and (terminated or truncated):  # nobody will read it
            observation = ""
        if not isinstance(observation, str):
            raise self._error(f"an observation must be text, and not {brief(observation)}")
        observation = observation.encode(errors="replace").decode()  # half of a surrogate pair cannot be tokenized
        self._note_numbers(info)
        self._turns.append(Turn(action, observation, float(reward)))
        return observation, float(reward), bool(terminated), bool(truncated)

    def close(self) -> None:
        """Its failure is only a warning: the episode is over, and an earlier error must not be hidden."""
        if self._worker and self._worker.is_stuck():
            self._worker.end()
            self._worker = Worker()
        try:
            if hasattr(self.record.instance, "close"):
                self._call("close", self.record.instance.close)
        except (UserError, TrainingStopped) as error:
            if not self.maker.has_warned:
                self.maker.has_warned = True
                warn(printable(str(error)))
        finally:
            if self._worker:
                self._worker.end()

    def _make(self) -> None:
        self.record.instance = self.maker.instance(self.question.seed)

    def _call(self, what: str, work: Callable[[], Any]) -> Any:
        if self._worker is None:
            return work()

        def finished_work() -> Any:
            result = work()
            return awaited(result) if inspect.isawaitable(result) else result

        try:
            return self._worker.call(self.maker.episode_name(self.question), finished_work, self.maker.seconds)
        except Failed as failure:
            raise self._error(f"{what} raised {describe(failure.error)}") from failure.error
        except TimeoutError:
            raise self._error(f"{what} did not return within --env-seconds {self.maker.seconds:g}") from None

    def _unpacked(self, method: str, result: Any, names: str) -> tuple[Any, ...]:
        is_whole = isinstance(result, tuple | list) and len(result) == len(names.split())
        if not (is_whole and isinstance(result[-1], Mapping)):
            raise self._error(f"{method} must return ({names}), where info is a dict. It returned {brief(result)}")
        return tuple(result)

    def _note_numbers(self, info: Mapping[Any, Any]) -> None:
        for name, value in info.items():
            if _is_number(value) and abs(value) < math.inf:
                self.record.info[str(name)] = float(value)

    def _error(self, what_is_wrong: str) -> UserError:
        return UserError(f"{self.maker.episode_name(self.question)}: {what_is_wrong}.")


def _is_number(value: Any) -> bool:
    """Python's, numpy's or torch's."""
    return isinstance(value.item() if getattr(value, "ndim", None) == 0 else value, (int, float, numbers.Real))
