"""The tasks of a run as one `Task`, whose problems are theirs, end to end. Most runs have only one task."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fractions import Fraction
from typing import Any

from nanorl.collect import stream
from nanorl.data.problems import Problem
from nanorl.rollouts import Episode
from nanorl.tasks.envs import TextEnv
from nanorl.tasks.text_task import TextTask


class Mixture:
    def __init__(self, parts: list[TextTask], weights: Sequence[float]) -> None:
        self.parts = parts
        self.shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]  # of the prompts
        self.starts = [sum(map(len, parts[:number])) for number in range(len(parts))]  # each part's first problem
        self.rows = [row for part in parts for row in part.rows]
        self.rules = parts[0].rules  # for what all the parts share, such as the tokenizer
        self.rewards = replace(parts[0].rewards, functions=[each for part in parts for each in part.rewards.functions])

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def problems(self) -> list[Problem]:
        return [row.problem for row in self.rows]

    @property
    def given(self) -> list[list[Episode]]:
        return [group for part in self.parts for group in part.given]

    def order(self, seed: int, places: range) -> list[int]:
        """The problems at these places of the stream. Each part goes through its own problems at its own pace.

        A part's k-th problem is due at the time (k + 1/2) / share, and the stream takes them as they fall due. So
        every batch has the shares, up to rounding, and not only the run on average.
        """
        half = Fraction(1, 2)
        earlier = max(0, places.start - len(self.parts))  # by this time, at most places.start problems were due
        taken = [math.ceil(earlier * share - half) for share in self.shares]
        problems = []
        for place in range(sum(taken), places.stop):
            due = [(count + half) / share for count, share in zip(taken, self.shares, strict=True)]
            number = due.index(min(due))
            part, count = self.parts[number], taken[number]
            if place in places:
                [problem] = stream(range(len(part)), f"{seed}{part.name}", range(count, count + 1))
                problems.append(self.starts[number] + problem)
            taken[number] += 1
        return problems

    def locate(self, problem: int) -> tuple[TextTask, int]:
        """The part that has this problem, and its index there."""
        number = sum(start <= problem for start in self.starts) - 1
        return self.parts[number], problem - self.starts[number]

    def env(self, problem: int, seed: int) -> TextEnv:
        part, index = self.locate(problem)
        return part.env(index, seed)

    def score(self, envs: Sequence[Any], episodes: Sequence[Episode], step: int) -> None:
        for part in self.parts:
            rows = [row for row, env in enumerate(envs) if env.rules is part.rules]
            part.score([envs[row] for row in rows], [episodes[row] for row in rows], step)

    def charge_cut_off(self, episodes: Sequence[Episode]) -> None:
        """Within each task, since the rewards of two tasks are on different scales."""
        for part in self.parts:
            part.charge_cut_off([episode for episode in episodes if episode.log.get("task", "") == part.name])

    @contextmanager
    def playing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(part.playing())
            yield
