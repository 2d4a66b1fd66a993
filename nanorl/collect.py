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
from typing import Any, NamedTuple, Protocol, TypeVar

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
from nanorl.support.tensors import indices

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
    dataset: Sequence[Any] = field(default=(), repr=False)  # the problems as text, for a user's loop or algorithm
    reward_names: Sequence[str] = ()  # every batch has these, even if none of its rows has a value
    # A checkpoint needs only these two counters.
    cursor: int = 0  # the next place in the stream
    steps: int = 0  # batches collected so far
    # What was played for the last batch, for the metrics.
    episodes: list[Episode] = field(default_factory=list)  # with those of dropped groups
    greedy_episodes: list[Episode] = field(default_factory=list)

    def collect(self, model: Transformer, problems: Iterable[int] | None = None) -> Rollouts:
        """The batch for the next training step. With `problems`, it has one group for each of those, and no others."""
        self.episodes, self.greedy_episodes = [], []
        if problems is None:
            batch = fill_batch(self._rounds(model), self.algorithm, self.hp)
        else:  # the ranks must agree
            chosen = parallel.on_first_rank(lambda: indices("problems", problems, len(self.data)))
            hp = replace(self.hp, prompts_per_step=len(chosen))
            batch = fill_batch([self._round(model, chosen)], self.algorithm, hp)
        self.steps += 1
        rewards = dict.fromkeys(self.reward_names, torch.full_like(batch.score, torch.nan))
        return replace(batch, rewards=rewards | batch.rewards, reward_weights=rewards | batch.reward_weights)

    def _rounds(self, model: Transformer) -> Iterator[Rollouts]:
        """A round has one group for each of the next `prompts_per_step` places. Most steps take a single round."""
        while True:
            places = range(self.cursor, self.cursor + self.hp.prompts_per_step)
            problems = self.order(self.seed, places) if self.order else stream(range(len(self.data)), self.seed, places)
            yield self._round(model, problems)

    def _round(self, model: Transformer, problems: list[int]) -> Rollouts:
        places = range(self.cursor, self.cursor + len(problems))
        self.cursor = places.stop
        if isinstance(self.data, list):
            episodes = numbered([[replace(e, problem=i) for e in self.data[i]] for i in problems], places)
            self.episodes += episodes
            batch = Rollouts.of(episodes, self.device)
        else:
            batch = self._played(model, self.data, problems, places)
        collected_with = checks.collection(self.algorithm, self.hp)
        return replace(batch, dataset=self.dataset, step=self.steps + 1, collected_with=collected_with)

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
        episode.problem, episode.group = groups[episode.group].problem, groups[episode.group].number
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


@functools.lru_cache(maxsize=64)  # a mixture has an order for each of its tasks
def _shuffled(count: int, seed: str) -> list[int]:
    return Random(seed).sample(range(count), count)
