"""The life of a user's object for one episode: it is made, called in a thread of its own, and closed.

Whatever goes wrong names the environment and the seed.
"""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nanorl.collect import Question
from nanorl.pretrained.tokenizer import Prompt
from nanorl.support.console import TrainingStopped, UserError, printable, warn
from nanorl.support.guest import Failed
from nanorl.support.user_code import describe
from nanorl.support.worker import Task, Worker

_SECONDS_TO_CLOSE = 30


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
    total_reward: Callable[[], Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"instance": None, "total_reward": None}  # these may be impossible to send to a rank


@dataclass
class Maker:
    """The user's class or function, and what all of its episodes share."""

    name: str
    make: Callable[[], Any]
    seconds: float  # the longest that a call may take
    has_tools: bool = False  # it is a class of tools, and not in Gymnasium's shape
    is_ours: bool = False
    delay: float = 0.0  # seconds by which its recent steps have held the sampler up
    hosts: "list[Host]" = field(default_factory=list)  # of the episodes that are open
    in_use: set[int] = field(default_factory=set)  # the ids of their objects
    warned_of: set[str] = field(default_factory=set)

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

    def close_all(self) -> None:
        """All at once, so that slow ones wait together."""
        hosts, self.hosts, self.in_use = self.hosts, [], set()
        for host in hosts:
            host.start_closing()
        for host in hosts:
            host.finish_closing()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned_of:
            self.warned_of.add(topic)
            warn(printable(message))

    def episode_name(self, question: Question) -> str:
        row = f" and {question.problem.origin}" if question.problem.row is not None else ""
        return f"the environment {self.name}, with the seed {question.seed}{row}"


class Host:
    """The user's object for one episode, and the thread that it lives in."""

    def __init__(self, maker: Maker, question: Question) -> None:
        self.maker = maker
        self.question = question
        self.name = maker.episode_name(question)
        self.record = Record(question.seed)
        self._worker: Worker | None = None
        self._closing: Task | None = None

    def open(self) -> Any:
        """Make the object. Whoever plays the episode calls `maker.close_all` in the end."""
        self._worker = None if self.maker.is_ours else Worker()
        self.maker.hosts.append(self)
        instance = self.call("making it", functools.partial(self.maker.instance, self.question.seed))
        if id(instance) in self.maker.in_use:
            raise self.error("another episode has the same object. Make a new one for each")
        self.maker.in_use.add(id(instance))
        self.record.instance = instance
        return instance

    def call(self, what: str, work: Callable[[], Any]) -> Any:
        if self._worker is None:
            return work()
        return self._result(what, self._worker.start(work), self.maker.seconds)

    def in_its_thread(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """For a tool, whose exceptions go to the model as they are."""

        @functools.wraps(method)
        def tool(*arguments: Any, **keywords: Any) -> Any:
            assert self._worker
            task = self._worker.start(functools.partial(method, *arguments, **keywords))
            try:
                return self._worker.wait(task, self.name, math.inf)
            except Failed as failure:
                raise failure.error from None

        return tool

    def start_closing(self) -> None:
        instance = self.record.instance
        if self._worker is None or self.maker.has_tools:  # there, `close` would be a tool like any other
            return
        if self._worker.is_stuck():
            self._worker.end()
            self._worker = Worker()
        self._closing = self._worker.start(lambda: instance.close() if hasattr(instance, "close") else None)

    def finish_closing(self) -> None:
        """A failure is only a warning: the episode is over, and an earlier error must not be hidden."""
        try:
            if self._closing:
                self._result("close", self._closing, min(self.maker.seconds, _SECONDS_TO_CLOSE))
        except (UserError, TrainingStopped) as error:
            self.maker.warn_once("close", str(error))
        if self._worker:
            self._worker.end()

    def _result(self, what: str, task: Task, seconds: float) -> Any:
        assert self._worker
        try:
            return self._worker.wait(task, self.name, seconds)
        except Failed as failure:
            raise self.error(f"{what} raised {describe(failure.error)}") from failure.error
        except TimeoutError:
            raise self.error(f"{what} did not return within {seconds:g} seconds (--env-seconds)") from None

    def error(self, what_is_wrong: str) -> UserError:
        return UserError(f"{self.name}: {what_is_wrong}.")
