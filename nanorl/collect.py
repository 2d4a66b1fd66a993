"""Where a batch comes from: episodes that the policy plays, or episodes that the data gives. All is in token ids.

Problems come from a *stream*: the data, shuffled and repeated for ever. A *place* is an index into that stream.
Every random number depends only on the seed and a place, so a run can go on from any place.
A *rank* is one process of a run on several GPUs.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from nanorl import checks
from nanorl.drawing import Sampling
from nanorl.engine import parallel
from nanorl.env import Env
from nanorl.hyperparameters import Hyperparameters
from nanorl.losses import Algorithm
from nanorl.model import Transformer
from nanorl.rollouts import Episode, Rollouts
from nanorl.sampler import play
from nanorl.support import signals
from nanorl.support.clock import Clock

T = TypeVar("T")
TRAINING_SEEDS = range(2**20, 2**31)  # for environments. Evaluation has the seeds below these.


class Task(Protocol):
    """All that the core knows of text, data, tools, games and rewards."""

    def __len__(self) -> int:
        """The number of problems."""

    def env(self, problem: int, seed: int) -> Env:
        """A fresh environment, for one episode of this problem."""

    def score(self, envs: Sequence[Env], episodes: Sequence[Episode], step: int) -> None:
        """Set each episode's `log`, and its `reward`: the batch's `score`.

        Reward functions may read `step`, the number of earlier steps.
        """

    def charge_cut_off(self, episodes: Sequence[Episode]) -> None:
        """Keep a limit from paying, as limits.py does. This sees the scored episodes of all ranks together."""

    def playing(self) -> AbstractContextManager[None]:
        """Environments are made, played and scored within this block. At its end they are closed."""


class Group(NamedTuple):
    """A group of episodes that is still to be played."""

    number: int  # no other group of the run has it
    problem: int  # its index in the task
    env_seed: int  # the same for the whole group, whose episodes must start alike
    sampler_seed: str


@dataclass
class Source:
    """An endless supply of training batches."""

    data: Task | list[list[Episode]]  # in the second form, a demonstration is a group of one, and a pair of two
    algorithm: Algorithm
    hp: Hyperparameters
    sampling: Sampling
    device: torch.device
    seed: int = 0
    clock: Clock = field(default_factory=Clock)
    order: Callable[[int, range], list[int]] | None = None  # (seed, places) -> problems, if not those of `stream`
    # A checkpoint needs only these two counters.
    cursor: int = 0  # the next place in the stream
    steps: int = 0  # batches collected so far
    # What was played for the last batch, for the metrics.
    episodes: list[Episode] = field(default_factory=list)  # with those of dropped groups
    greedy_episodes: list[Episode] = field(default_factory=list)

    def collect(self, model: Transformer) -> Rollouts:
        """The batch for the next training step."""
        self.episodes, self.greedy_episodes = [], []
        batch = fill_batch(self._rounds(model), self.algorithm, self.hp)
        self.steps += 1
        return batch

    def _rounds(self, model: Transformer) -> Iterator[Rollouts]:
        """A round has one group for each of the next `prompts_per_step` places. Most steps take a single round."""
        while True:
            places = range(self.cursor, self.cursor + self.hp.prompts_per_step)
            self.cursor = places.stop
            problems = self.order(self.seed, places) if self.order else stream(range(len(self.data)), self.seed, places)
            if isinstance(self.data, list):
                batch = self._given(self.data, problems, places)
            else:
                batch = self._played(model, self.data, problems, places)
            yield replace(batch, step=self.steps + 1, collected_with=checks.collection(self.algorithm, self.hp))

    def _given(self, data: list[list[Episode]], problems: list[int], places: range) -> Rollouts:
        episodes = numbered([data[problem] for problem in problems], places)
        self.episodes += episodes
        return Rollouts.of(episodes, self.device)

    def _played(self, model: Transformer, task: Task, problems: list[int], places: range) -> Rollouts:
        groups = []
        for place, problem in zip(places, problems, strict=True):
            env_seed = Random(f"{self.seed}/environment/{place}").choice(TRAINING_SEEDS)
            groups.append(Group(place, problem, env_seed, sampler_seed=f"{self.seed}/train/{place}"))

        episodes = play_on_all_ranks(model, task, groups, self.hp.group_size, self.sampling, self.steps, self.clock)
        self.episodes += episodes
        batch = Rollouts.of(episodes, self.device)
        if not self.algorithm.greedy_baseline:
            return batch

        # ReMax compares each episode with the greedy one for the same problem.
        greedy = play_on_all_ranks(model, task, groups, 1, self.sampling.greedy(), self.steps, self.clock)
        self.greedy_episodes += greedy
        greedy_score = Rollouts.of(greedy, self.device).score  # [prompts]
        return replace(batch, recorded_greedy_score=greedy_score.repeat_interleave(self.hp.group_size))


def play_and_score(
    model: Transformer, task: Task, groups: Sequence[Group], samples: int, sampling: Sampling, step: int, clock: Clock
) -> list[Episode]:
    """`samples` scored episodes for each group, in order."""
    with task.playing():
        with clock("sample"):
            envs = [[task.env(group.problem, group.env_seed) for _ in range(samples)] for group in groups]
            episodes = play(model, envs, [group.sampler_seed for group in groups], sampling)
        with clock("score"):
            task.score([env for group_envs in envs for env in group_envs], episodes, step)
    for episode in episodes:  # `play` has numbered the groups 0, 1, 2 ...
        episode.group = groups[episode.group].number
        parallel.prepare_to_gather(episode)
    return episodes


def play_on_all_ranks(
    model: Transformer, task: Task, groups: Sequence[Group], samples: int, sampling: Sampling, step: int, clock: Clock
) -> list[Episode]:
    """The result of `play_and_score`. Each rank plays its share of the groups, and every rank gets all the episodes."""
    mine = [groups[index] for index in parallel.share(len(groups))]
    shares = parallel.gather(lambda: play_and_score(model, task, mine, samples, sampling, step, clock))
    # A Ctrl-C may have killed a reward function's own process, and so spoiled a score. Never train on that.
    parallel.gather(signals.stop_if_asked)  # if one rank raises in a gather, they all do
    episodes = [episode for share in shares for episode in share]
    task.charge_cut_off(episodes)
    return episodes


def fill_batch(rounds: Iterable[Rollouts], algorithm: Algorithm, hp: Hyperparameters) -> Rollouts:
    """The first round. If the algorithm drops some of its groups, as DAPO does, further rounds replace them.

    After `max_refills` further rounds it gives up, and then the batch is smaller, or empty.
    """
    hp = algorithm.with_defaults(hp)
    kept: list[Rollouts] = []
    for batch in rounds:
        if algorithm.keep is None:
            return batch
        batch = replace(batch, group=_unused_numbers(batch, kept), reward=batch.placed_score())
        wanted = checks.per_group(algorithm.keep(batch, hp), batch)  # [prompts]
        group_size = len(batch) // batch.groups
        kept.append(batch[wanted.repeat_interleave(group_size)])
        if sum(part.groups for part in kept) >= hp.prompts_per_step or len(kept) > hp.max_refills:
            break
    return Rollouts.join(kept)[: hp.prompts_per_step * group_size]


def _unused_numbers(batch: Rollouts, kept: list[Rollouts]) -> Tensor:  # [rows]
    """Two groups with one number and one prompt would become one group. So if a number repeats, we give new ones."""
    numbers = torch.cat([part.group[part.starts_group] for part in [*kept, batch] if part])
    if len(numbers.unique()) == len(numbers):
        return batch.group
    return numbers.max() + batch.starts_group.cumsum(0)


def numbered(groups: Sequence[list[Episode]], numbers: range) -> list[Episode]:
    """Copies of the groups' episodes, in one list. Each has the number of its group."""
    episodes = []
    for number, group in zip(numbers, groups, strict=True):
        episodes += [replace(episode, group=number) for episode in group]
    return episodes


def stream(data: Sequence[T], seed: int | str, places: range) -> list[T]:
    """The items at these places of the stream. Each pass over the data has its own order."""
    chosen = []
    for place in places:
        data_pass, index = divmod(place, len(data))
        order = _shuffled(len(data), f"{seed}/order/{data_pass}")
        chosen.append(data[order[index]])
    return chosen


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: str) -> list[int]:
    return Random(seed).sample(range(count), count)
