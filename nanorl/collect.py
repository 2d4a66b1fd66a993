"""Where a batch comes from: the policy's own samples, demonstrations, or preference pairs.

All three sources give the same `Rollouts`. For samples, the path is: the next questions of the stream, an
environment for each episode, `play`, and then the reward functions.

The stream is the data, shuffled and repeated for ever. A place is an index into it.
"""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from random import Random
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch

from nanorl.engine import parallel
from nanorl.env import Env, OneTurn, ToolUse
from nanorl.hyperparameters import Hyperparameters
from nanorl.losses import Algorithm
from nanorl.model import Transformer
from nanorl.rollouts import Episode, Rollouts
from nanorl.sampler import Sampling, play
from nanorl.support import checks
from nanorl.support.clock import Clock

if TYPE_CHECKING:
    from nanorl.data.problems import Problem
    from nanorl.pretrained import Tokenizer
    from nanorl.pretrained.tokenizer import Prompt
    from nanorl.tasks.environments import Environments
    from nanorl.tasks.hosting import Record
    from nanorl.tasks.scoring import Scorer
    from nanorl.tools.functions import Call
    from nanorl.tools.toolbox import Toolbox

T = TypeVar("T")
TRAINING_SEEDS = range(2**20, 2**31)  # for environments. Evaluation has the seeds below these.


class Question(NamedTuple):
    """One row of the data, as token ids."""

    problem: "Problem"  # the row as text, with its gold answer and its other columns
    prompt: list[int]
    demonstration: list[int]  # a completion to imitate, or the chosen one of a pair
    rejected: list[int] | None = None  # the other one of a pair
    told: Collection[int] = ()  # the positions in the demonstration that hold observation tokens
    seed: int = 0  # for an environment, which makes the real prompt from it


@dataclass
class Attempt:
    """One episode on one question, with its text and its rewards."""

    question: Question
    episode: Episode
    text: str = ""
    score: float | None = None  # the weighted sum of the rewards that applied
    rewards: dict[str, float | None] = field(default_factory=dict)  # each reward's own value
    # The rest is only for the metrics and the logs.
    correct: float | None = None  # whether it gave the gold answer
    extras: dict[str, str] = field(default_factory=dict)  # from a reward function's log_extra
    logged: dict[str, float] = field(default_factory=dict)  # from its log_metric
    last_turn: str = ""  # what the policy wrote after the last observation
    calls: "list[Call] | None" = None  # None if there were no tools to call
    record: "Record | None" = None  # None if it was not played in an environment of the user's

    @property
    def prompt(self) -> "Prompt":
        return self.record.prompt if self.record else self.question.problem.prompt

    @property
    def turns(self) -> int:
        if self.record and self.record.turns is not None:
            return len(self.record.turns)
        return 1 + (self.calls[-1].turn if self.calls else 0)


@dataclass
class Source:
    """An endless supply of training batches."""

    questions: Sequence[Question]
    algorithm: Algorithm
    hp: Hyperparameters
    collector: "Collector"
    device: torch.device
    seed: int | str = 0
    # Random numbers come from the seed and the place, so a checkpoint needs only these two counters.
    cursor: int = 0  # the next place in the stream of questions
    steps: int = 0  # batches collected so far
    # What went into the last batch, for the metrics.
    attempts: list[Attempt] = field(default_factory=list)  # with those of dropped groups
    greedy_attempts: list[Attempt] = field(default_factory=list)

    def collect(self, model: Transformer) -> Rollouts:
        """The batch for the next training step."""
        self.attempts, self.greedy_attempts = [], []
        self.collector.scorer.progress.global_step = self.steps  # reward functions may read it
        self.steps += 1
        return fill_batch(self._rounds(model), self.algorithm, self.hp)

    def _rounds(self, model: Transformer) -> Iterator[Rollouts]:
        while True:
            places = range(self.cursor, self.cursor + self.hp.prompts_per_step)
            self.cursor = places.stop
            batch = self.rollouts(model, stream(self.questions, self.seed, places), places)
            yield replace(batch, step=self.steps, collected_with=checks.collection(self.algorithm, self.hp))

    def rollouts(self, model: Transformer, questions: Sequence[Question], places: range) -> Rollouts:
        """One group of rows for each question."""
        raise NotImplementedError


class Samples(Source):
    """Reinforcement learning: the policy writes the completions, and the rewards judge them."""

    def rollouts(self, model: Transformer, questions: Sequence[Question], places: range) -> Rollouts:
        seeds = [Random(f"{self.seed}/environment/{place}").choice(TRAINING_SEEDS) for place in places]
        questions = [question._replace(seed=seed) for question, seed in zip(questions, seeds, strict=True)]
        attempts = self.collector.attempt(model, questions, places, f"{self.seed}/train", self.hp.group_size)
        self.attempts += attempts
        batch = as_batch(attempts, self.device)
        if not self.algorithm.greedy_baseline:
            return batch
        greedy = self.collector.greedy().attempt(model, questions, places, seed="")
        self.greedy_attempts += greedy
        greedy_score = as_batch(greedy, self.device).score  # [prompts]
        return replace(batch, greedy_score=greedy_score.repeat_interleave(self.hp.group_size))


class Demonstrations(Source):
    """Supervised fine-tuning: the data supplies one completion for each question."""

    def rollouts(self, model: Transformer, questions: Sequence[Question], places: range) -> Rollouts:
        attempts = demonstrations(questions, places)
        self.attempts += attempts
        return as_batch(attempts, self.device)


class Pairs(Source):
    """Preference learning: the data supplies a group of two, the chosen completion and then the rejected one."""

    def rollouts(self, model: Transformer, questions: Sequence[Question], places: range) -> Rollouts:
        attempts = pairs(questions, places)
        self.attempts += attempts
        return as_batch(attempts, self.device)


SOURCES = {"samples": Samples, "demonstrations": Demonstrations, "pairs": Pairs}


@dataclass
class Collector:
    """Questions in, scored attempts out. Training and evaluation both use it."""

    tokenizer: "Tokenizer"
    scorer: "Scorer"  # holds the reward functions
    sampling: Sampling
    toolbox: "Toolbox | None" = None
    clock: Clock = field(default_factory=Clock)
    environments: "Environments | None" = None  # the user's own

    def attempt(
        self, model: Transformer, questions: Sequence[Question], places: range, seed: str, samples: int = 1
    ) -> list[Attempt]:
        """A group of `samples` scored attempts at each question. Each rank does its share, and all get the whole.

        A question's random numbers come from `seed` and its place in the stream, whichever rank has it.
        """
        mine = parallel.share(len(questions))
        my_questions = [questions[i] for i in mine]
        my_places = [places[i] for i in mine]
        shares = parallel.gather(functools.partial(self._attempt, model, my_questions, my_places, seed, samples))
        attempts = [attempt for share in shares for attempt in share]
        for row, attempt in enumerate(attempts):
            attempt.question = questions[row // samples]
        return attempts

    def _attempt(
        self, model: Transformer, questions: list[Question], places: list[int], seed: str, samples: int
    ) -> list[Attempt]:
        with closing(self):
            with self.clock("sample"):
                attempts = self.sample(model, questions, [f"{seed}/{place}" for place in places], samples)
            with self.clock("score"):
                self.score(attempts)
        for attempt in attempts:
            attempt.episode.group = places[attempt.episode.group]  # a number that no other group of the run has
            del attempt.question  # every rank has it already, and it may hold objects that cannot be sent
            parallel.prepare_to_gather(attempt.episode)
        return attempts

    def sample(
        self, model: Transformer, questions: Sequence[Question], seeds: Sequence[str], samples: int
    ) -> list[Attempt]:
        groups = [[self.make_env(question) for _ in range(samples)] for question in questions]
        episodes = play(model, groups, seeds, self.sampling)
        envs = [env for group in groups for env in group]
        attempts = []
        for env, episode in zip(envs, episodes, strict=True):
            text = self.tokenizer.text(episode.completion)
            attempts.append(Attempt(questions[episode.group], episode, text, calls=env.calls, record=env.record))
        return attempts

    def make_env(self, question: Question) -> Env:
        if self.environments:
            return self.environments.make(question, self.sampling.max_new_tokens)
        if self.toolbox:
            return ToolUse(question.prompt, self.toolbox, self.sampling.max_new_tokens)
        return OneTurn(question.prompt, self.tokenizer.stop_ids)

    def score(self, attempts: list[Attempt]) -> None:
        """The score is the weighted sum of the rewards. A reward of None does not apply, and is not a zero."""
        for reward, values in self.scorer.call_rewards(attempts, self):
            for attempt, value in zip(attempts, values, strict=True):
                attempt.rewards[reward.name] = value
                if value is not None:
                    attempt.score = (attempt.score or 0.0) + reward.weight * value

    def close(self) -> None:
        """Close the user's environments. Call this after `score`, because a reward function may read them."""
        if self.environments:
            self.environments.close()

    def greedy(self) -> "Collector":
        return replace(self, sampling=replace(self.sampling, temperature=0))


def fill_batch(rounds: Iterable[Rollouts], algorithm: Algorithm, hp: Hyperparameters) -> Rollouts:
    """The first round of samples. If the algorithm drops groups, as DAPO does, further rounds fill their places.

    It may run out of refills, and then the batch is smaller, or empty.
    """
    hp = algorithm.with_defaults(hp)
    kept = []
    for batch in rounds:
        if algorithm.keep is None:
            return batch
        wanted = checks.per_group(algorithm.keep(batch, hp), batch)  # [prompts]
        group_size = len(batch) // batch.groups
        kept.append(batch[wanted.repeat_interleave(group_size)])
        if sum(part.groups for part in kept) >= hp.prompts_per_step or len(kept) > hp.max_refills:
            break
    return Rollouts.join(kept)[: hp.prompts_per_step * group_size]


def demonstrations(questions: Sequence[Question], places: range) -> list[Attempt]:
    attempts = []
    for question, place in zip(questions, places, strict=True):
        attempts.append(_from_data(question, place, question.demonstration, question.problem.demonstration))
    return attempts


def pairs(questions: Sequence[Question], places: range) -> list[Attempt]:
    attempts = []
    for question, place in zip(questions, places, strict=True):
        attempts.append(_from_data(question, place, question.demonstration, question.problem.demonstration))
        attempts.append(_from_data(question, place, question.rejected or [], question.problem.rejected))
    return attempts


def _from_data(question: Question, group: int, tokens: list[int], text: str | None) -> Attempt:
    """A completion from the data, in the same form as a sampled one."""
    episode = Episode(question.prompt, group, tokens, [0.0] * len(tokens), finished=True, told=set(question.told))
    return Attempt(question, episode, text or "", score=1.0)


def as_batch(attempts: Sequence[Attempt], device: torch.device) -> Rollouts:
    batch = Rollouts.of([attempt.episode for attempt in attempts], device)
    scores = [math.nan if attempt.score is None else attempt.score for attempt in attempts]
    return replace(batch, score=batch.score.new_tensor(scores))


def stream(questions: Sequence[T], seed: int | str, places: range) -> list[T]:
    """The questions at these places of an endless stream. Each pass over the data has its own order."""
    chosen = []
    for place in places:
        data_pass, index = divmod(place, len(questions))
        order = _shuffled(len(questions), f"{seed}/order/{data_pass}")
        chosen.append(questions[order[index]])
    return chosen


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: str) -> list[int]:
    return Random(seed).sample(range(count), count)
