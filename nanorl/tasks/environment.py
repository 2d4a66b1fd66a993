"""Problems in, scored completions out. Each rank does its share, and every rank gets the whole."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from random import Random
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch

from nanorl import parallel
from nanorl.clock import Clock
from nanorl.console import UserError, warn
from nanorl.model import Transformer
from nanorl.pretrained import Tokenizer
from nanorl.rollouts import Episode, Rollouts
from nanorl.sampler import generate
from nanorl.tasks.problems import Problem
from nanorl.tasks.rewards import Reward, answer

T = TypeVar("T")


class Question(NamedTuple):
    """A problem, as one model's token ids."""

    problem: Problem
    prompt: list[int]
    demonstration: list[int]  # empty unless asked for
    rejected: list[int] | None = None  # only for a reward model

    @property
    def origin(self) -> str:
        return self.problem.origin or f"the prompt {self.problem.prompt!r:.80}"


@dataclass
class Attempt:
    """One completion, and all that is known about it."""

    question: Question
    episode: Episode
    text: str = ""
    score: float | None = None  # the weighted sum of the rewards that applied
    correct: float | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    extras: dict[str, str] = field(default_factory=dict)  # from a reward function's log_extra
    logged: dict[str, float] = field(default_factory=dict)  # from its log_metric


def encode(
    problems: Sequence[Problem], tokenizer: Tokenizer, *, raw: bool, limit: int, demonstration_limit: int = 0
) -> list[Question]:
    """Whatever is too long is skipped, never cut: a cut would go through the template or lose the ending."""
    questions, skipped = [], defaultdict(list)
    for problem in problems:
        shown = demonstration_limit and problem.demonstration is not None
        demonstration = tokenizer.encode(problem.demonstration or "") + tokenizer.stop_ids[:1] if shown else []
        question = Question(problem, tokenizer.encode_prompt(problem.prompt, raw or problem.raw), demonstration)
        if not question.prompt:
            skipped["no prompt"].append(question.origin)
        elif len(question.prompt) > limit:
            skipped[f"a prompt over {limit:,} tokens (--max-prompt-tokens)"].append(question.origin)
        elif len(demonstration) > demonstration_limit:
            skipped[f"a completion over {demonstration_limit:,} tokens (--max-new-tokens)"].append(question.origin)
        elif demonstration_limit and not demonstration:
            skipped["no completion or answer column to imitate"].append(question.origin)
        else:
            questions.append(question)
    report_skipped(skipped, len(problems))
    return questions


def report_skipped(skipped: dict[str, list[str]], rows: int) -> None:
    """`skipped` maps each reason to the origins of its rows."""
    if sum(map(len, skipped.values())) == rows:
        raise UserError(f"no row is left: each has {' or '.join(skipped)}. See {next(iter(skipped.values()))[0]}.")
    for reason, origins in skipped.items():
        listed = ", ".join(origins[:3]) + (", ..." if len(origins) > 3 else "")
        warn(f"skipped {len(origins):,} of {rows:,} rows, with {reason}: {listed}")


def stream(questions: Sequence[T], seed: int | str, places: range) -> list[T]:
    """The questions at these places of an endless stream, in which each pass has its own order."""
    count = len(questions)
    return [questions[_order(count, f"{seed}/order/{place // count}")[place % count]] for place in places]


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: str) -> list[int]:
    return Random(seed).sample(range(count), count)


def as_batch(attempts: Sequence[Attempt], device: torch.device) -> Rollouts:
    batch = Rollouts.of([attempt.episode for attempt in attempts], device)
    return replace(batch, score=batch.score.new_tensor([torch.nan if a.score is None else a.score for a in attempts]))


def demonstrations(questions: Sequence[Question], places: range) -> list[Attempt]:
    """The data's own completions, as if they had been sampled. A rejected one follows its chosen one."""
    return [
        Attempt(q, Episode(q.prompt, place, ids, [0.0] * len(ids), finished=True), text or "", score=1.0)
        for q, place in zip(questions, places, strict=True)
        for ids, text in [(q.demonstration, q.problem.demonstration), (q.rejected, q.problem.rejected)]
        if ids
    ]


@dataclass
class Environment:
    tokenizer: Tokenizer
    rewards: list[Reward]
    columns: list[str]  # of all the data, so that a reward gets the same arguments in every batch
    sampling: dict[str, Any]  # the keyword arguments of `generate`
    clock: Clock = field(default_factory=Clock)
    progress: SimpleNamespace = field(default_factory=lambda: SimpleNamespace(global_step=0, max_steps=0))

    def attempt(
        self, model: Transformer, questions: Sequence[Question], places: range, seed: str, **sampling: Any
    ) -> list[Attempt]:
        """Sample and score. A question's random numbers come from `seed` and its place, whichever rank has it."""

        def my_share() -> list[Attempt]:
            mine = parallel.share(len(questions))
            with self.clock("sample"):
                prompts, seeds = [questions[i].prompt for i in mine], [f"{seed}/{places[i]}" for i in mine]
                episodes = generate(model, prompts, seeds, stop_ids=self.tokenizer.stop_ids, **self.sampling | sampling)
            attempts = [
                Attempt(
                    questions[mine[e.group]], replace(e, group=places[mine[e.group]]), self.tokenizer.text(e.completion)
                )
                for e in episodes
            ]
            with self.clock("score"):
                return self.score(attempts) if attempts else []

        return [attempt for share in parallel.gather(my_share) for attempt in share]

    def score(self, attempts: list[Attempt]) -> list[Attempt]:
        problems = [attempt.question.problem for attempt in attempts]

        def log_metric(name: str, value: float) -> None:
            for attempt in attempts:
                attempt.logged[name] = float(value)

        def log_extra(name: str, values: list[Any]) -> None:
            for attempt, value in zip(attempts, values, strict=True):
                attempt.extras[name] = str(value)

        arguments: dict[str, Any] = {
            "answer": [problem.answer for problem in problems],
            **{name: [problem.columns.get(name) for problem in problems] for name in self.columns},
            "prompts": [problem.prompt for problem in problems],
            "completions": [  # as in TRL: text for a text prompt, and messages for messages
                a.text if isinstance(problem.prompt, str) else [{"role": "assistant", "content": a.text}]
                for a, problem in zip(attempts, problems, strict=True)
            ],
            "completion_ids": [list(attempt.episode.completion) for attempt in attempts],
            "finished": [attempt.episode.finished for attempt in attempts],
            "gold": [problem.answer for problem in problems],
            "trainer_state": self.progress,
            "log_metric": log_metric,
            "log_extra": log_extra,
        }
        correct = answer(arguments["completions"], arguments["gold"], arguments["finished"])
        for attempt, verdict in zip(attempts, correct, strict=True):
            attempt.correct = verdict
        for reward in self.rewards:
            values = correct if reward.function is answer else reward(arguments, [a.question.origin for a in attempts])
            for attempt, value in zip(attempts, values, strict=True):
                attempt.rewards[reward.name] = value
                if value is not None:
                    attempt.score = (attempt.score or 0.0) + reward.weight * value
        return attempts
