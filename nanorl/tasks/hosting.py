"""The life of a user's object for one episode: it is made, called in a thread of its own, and closed.

Whatever goes wrong names the environment and the seed.
"""

import functools
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nanorl.data.problems import Problem
from nanorl.data.settings import TaskSettings
from nanorl.support.console import TrainingStopped, UserError, warn
from nanorl.support.guest import Failed
from nanorl.support.user_code import describe, import_function, name_of
from nanorl.support.worker import Pending, Worker
from nanorl.tasks.catalog import TASKS
from nanorl.tools.functions import tool_class

_SECONDS_TO_CLOSE = 30


@dataclass
class Maker:
    """The user's class or function, and what all of its episodes share."""

    name: str
    make: Callable[[], Any]
    seconds: float  # the longest that a call may take
    has_tools: bool = False  # it is a class of tools, and not in Gymnasium's shape
    is_ours: bool = False  # then it needs no thread
    delay: float = 0.0  # seconds by which its recent steps have held the sampler up
    hosts: "list[Host]" = field(default_factory=list)  # of the episodes that are open
    in_use: set[int] = field(default_factory=set)  # the ids of their objects
    warned_of: set[str] = field(default_factory=set)

    @property
    def pays(self) -> bool:
        return not self.has_tools or hasattr(self.make, "get_reward")

    @property
    def is_slow(self) -> bool:
        """Quick steps are waited for. The batches, and with them the rounding, then repeat exactly."""
        return self.delay > 0.5

    def note_step(self, seconds: float) -> None:
        """Each step may take 2 ms. One long step, such as a first one that imports something, is not enough."""
        self.delay = min(max(self.delay + min(seconds, 0.3) - 0.002, 0.0), 1.0)

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Its objects are closed after this block, and the global generators, which they seed, are put back."""
        python, numpy = random.getstate(), np.random.get_state()
        torchs = [(generator, generator.get_state()) for generator in _torch_generators()]
        try:
            yield
        finally:
            self._close_all()
            random.setstate(python)
            np.random.set_state(numpy)
            for generator, state in torchs:
                generator.set_state(state)

    def _close_all(self) -> None:
        """All at once, so that slow ones wait together."""
        hosts, self.hosts, self.in_use = self.hosts, [], set()
        for host in hosts:
            host.start_closing()
        for host in hosts:
            host.finish_closing()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned_of:
            self.warned_of.add(topic)
            warn(message)


def _torch_generators() -> list[torch.Generator]:
    """The global ones that are in use. `torch.manual_seed` would also seed those of devices that we cannot put back."""
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def load_maker(settings: TaskSettings) -> Maker | None:
    """From --env, or from a class among --tools."""
    spec, seconds = settings.env, settings.env_seconds
    if spec is None:
        with_state = tool_class(settings.tools)
        return Maker(name_of(with_state), with_state, seconds, has_tools=True) if with_state else None
    if settings.tools not in ((), ("none",)):
        raise UserError("give --env or --tools, and not both. An environment can call tools itself, in its step.")
    if settings.prompt_template:
        raise UserError("--prompt-template does nothing with --env, whose reset writes the prompt.")
    if callable(spec):
        return Maker(name_of(spec), spec, seconds)
    if spec in TASKS and (game := TASKS[spec].game):
        return Maker(spec, game, seconds, is_ours=True)
    source, _, name = spec.rpartition(":")
    if not source:
        raise UserError(f"--env {spec}: expected file.py:name or module:name, of a class or a function.")
    return Maker(name, import_function(source, name), seconds)


class Host:
    """The user's object for one episode, and the thread that it lives in."""

    def __init__(self, maker: Maker, problem: Problem, seed: int) -> None:
        self.maker = maker
        self.seed = seed
        row = f" and {problem.origin}" if problem.row is not None else ""
        self.name = f"the environment {maker.name}, with the seed {seed}{row}"
        self.instance: Any = None
        self._worker: Worker | None = None
        self._closing: Pending | None = None

    def open(self) -> Any:
        """Make the object. Call this within `maker.playing`."""
        self._worker = None if self.maker.is_ours else Worker()
        self.maker.hosts.append(self)
        instance = self.call("making it", self._make)
        if id(instance) in self.maker.in_use:
            raise self.error("another episode has the same object. Make a new one for each")
        self.maker.in_use.add(id(instance))
        self.instance = instance
        return instance

    def _make(self) -> Any:
        """An environment that draws from a global generator then still sets a whole group the same problem."""
        random.seed(self.seed)
        np.random.seed(self.seed)
        for generator in _torch_generators():
            generator.manual_seed(self.seed)
        return self.maker.make()

    def call(self, what: str, work: Callable[[], Any]) -> Any:
        if self._worker is None:
            return work()
        return self._result(what, self._worker.start(work), self.maker.seconds)

    def in_its_thread(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """For a tool, whose exceptions go to the model as they are."""

        @functools.wraps(method)
        def tool(*arguments: Any, **keywords: Any) -> Any:
            assert self._worker
            call = self._worker.start(functools.partial(method, *arguments, **keywords))
            try:
                return self._worker.wait(call, self.name, math.inf)
            except Failed as failure:
                raise failure.error from None

        return tool

    def start_closing(self) -> None:
        instance = self.instance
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

    def _result(self, what: str, call: Pending, seconds: float) -> Any:
        assert self._worker
        try:
            return self._worker.wait(call, self.name, seconds)
        except Failed as failure:
            raise self.error(f"{what} raised {describe(failure.error)}") from failure.error
        except TimeoutError:
            raise self.error(f"{what} did not return within {seconds:g} seconds (--env-seconds)") from None

    def error(self, what_is_wrong: str) -> UserError:
        return UserError(f"{self.name}: {what_is_wrong}.")
