"""Calling the reward functions on a batch of attempts, with the arguments that TRL would give them."""

import functools
import numbers
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from nanorl.answers.check import fault_of
from nanorl.collect import Attempt, Collector
from nanorl.data.problems import Problem
from nanorl.data.settings import TaskSettings
from nanorl.pretrained.tokenizer import Prompt, as_answer, as_messages
from nanorl.support.console import UserError, brief, note, speaks, warn
from nanorl.tasks import environments
from nanorl.tasks.built_in_rewards import answer, retool
from nanorl.tasks.reward_arguments import Arguments, required
from nanorl.tasks.rewards import Reward, RewardSpec, load_rewards


@dataclass
class Scorer:
    rewards: list[Reward]
    columns: list[str]  # of all the data, so that a reward gets the same arguments in every batch
    progress: SimpleNamespace = field(default_factory=lambda: SimpleNamespace(global_step=0, max_steps=0))
    form: str = "auto"  # of the prompts and completions that the user's functions get: --reward-input
    checks_answers: bool = True  # false where an environment is the only judge

    @staticmethod
    def of(
        specs: Sequence[RewardSpec],
        settings: TaskSettings,
        problems: list[Problem],
        needed: bool = True,
        has_teacher: bool = False,
    ) -> "Scorer":
        """Load the rewards, and check them against the data.

        Without any, the gold answers are the reward, unless an environment pays or there is a teacher to learn from.
        """
        has_gold = any(problem.answer is not None for problem in problems)
        maker = environments.load_maker(settings)
        is_paid = environments.pays(maker)
        by_default = ["answer"] if (has_gold or needed) and not (is_paid or has_teacher) else []
        rewards = load_rewards(specs or by_default)
        columns = sorted({name for problem in problems for name in problem.columns})
        by_gold = any(reward.function in (answer, retool) for reward in rewards)
        if by_gold and problems[0] is environments.FROM_A_SEED:
            raise UserError(
                "without --data there are no gold answers. Give your own --reward, or add a get_reward method to "
                "your class of tools. If the class has Gymnasium's interface, give it to --env."
            )
        if by_gold and not has_gold:
            raise UserError(
                f"the data has no gold answers to score with: besides the prompt, its columns are {columns}. "
                "Name one with --answer-column, or give --reward a file.py:function or a reward model."
            )
        for argument, column in settings.pairs("reward_arg").items():
            if all(problem.columns.get(argument) is None for problem in problems):
                others = [name for name in columns if name != argument]
                raise UserError(
                    f"--reward-arg {argument}={column}: no row has {column}. The columns are {others}, and gold."
                )
        if by_gold and speaks():
            _report_faulty_gold(problems)
        for reward in rewards:
            reward.check_arguments({*columns, "answer"} if has_gold else columns)
            if "environments" in required(reward.function) and not (maker or "environments" in columns):
                raise UserError(f"the reward {reward.name} needs environments. Give --env, or a class in --tools.")
        if is_paid:
            rewards = [replace(each, name="environment_2") if each.name == "environment" else each for each in rewards]
            rewards.insert(0, Reward("environment", environments.environment_reward))
        return Scorer(rewards, columns, form=settings.reward_input, checks_answers=bool(specs) or not is_paid)

    def call_rewards(self, attempts: list[Attempt], collector: Collector) -> list[tuple[Reward, list[float | None]]]:
        """Each reward, with its value for each attempt. Every attempt is also checked against its gold answer."""
        if not attempts:
            return []
        for attempt in attempts:
            attempt.last_turn = _last_turn(attempt, collector)
        arguments = self._arguments(attempts, collector)
        if self.checks_answers:
            correct = answer(arguments.ours["last_turn"], arguments.ours["gold"], arguments.ours["finished"])
            for attempt, verdict in zip(attempts, correct, strict=True):
                attempt.correct = verdict
        results = []
        for reward in self.rewards:
            if reward.function is answer:
                results.append((reward, [attempt.correct for attempt in attempts]))
            else:
                results.append((reward, reward(arguments)))
        return results

    def _arguments(self, attempts: list[Attempt], collector: Collector) -> Arguments:
        problems = [attempt.question.problem for attempt in attempts]
        ours: dict[str, Any] = {
            "answer": [problem.answer for problem in problems],
            "prompts": [attempt.prompt for attempt in attempts],
            "records": [attempt.record for attempt in attempts],
            "completions": [completion_of(attempt, collector) for attempt in attempts],
            "transcript": [attempt.text for attempt in attempts],
            "last_turn": [attempt.last_turn for attempt in attempts],
            "turns": [attempt.turns for attempt in attempts],
            "max_new_tokens": collector.sampling.max_new_tokens,
            "completion_ids": [list(attempt.episode.completion) for attempt in attempts],
            "finished": [attempt.episode.finished for attempt in attempts],
            "gold": [problem.answer for problem in problems],
            "trainer_state": self.progress,
            "log_metric": functools.partial(_log_metric, attempts),
            "log_extra": functools.partial(_log_extra, attempts),
        }
        reshaped = {"prompts": ours["prompts"], "completions": ours["completions"]}
        if self.form == "text":
            reshaped["prompts"] = [_as_text(attempt.prompt) for attempt in attempts]
            reshaped["completions"] = ours["transcript"]
        elif self.form == "messages":
            reshaped["prompts"] = [as_messages(attempt.prompt) for attempt in attempts]
            reshaped["completions"] = [_as_messages(attempt, collector) for attempt in attempts]
        columns = {name: [problem.columns.get(name) for problem in problems] for name in self.columns}
        return Arguments(ours, reshaped, columns, origins=[_origin(attempt) for attempt in attempts])


def _origin(attempt: Attempt) -> str:
    place = attempt.question.problem.place
    return f"{place} with the seed {attempt.record.seed}" if attempt.record else place


def completion_of(attempt: Attempt, collector: Collector) -> Any:
    """As in TRL: text for a text prompt, and messages for messages."""
    return attempt.text if isinstance(attempt.prompt, str) else _as_messages(attempt, collector)


def _as_text(prompt: Prompt) -> str:
    """Without the system message, which a text prompt does not hold either."""
    return "\n\n".join(message["content"] for message in as_messages(prompt) if message["role"] != "system")


def _as_messages(attempt: Attempt, collector: Collector) -> list[dict[str, Any]]:
    if attempt.record and attempt.record.turns:
        chat = []
        for turn in attempt.record.turns:
            chat += [as_answer(turn.action), *as_messages(turn.observation)]
        return chat[:-1]  # like any completion, it ends with the model's message
    messages = None
    if collector.toolbox and attempt.calls:
        messages = collector.toolbox.messages(attempt.episode, attempt.calls)
    return messages or [as_answer(attempt.text)]


def _last_turn(attempt: Attempt, collector: Collector) -> str:
    episode = attempt.episode
    return collector.tokenizer.text(episode.completion[max(episode.told) + 1 :]) if episode.told else attempt.text


def _log_metric(attempts: list[Attempt], name: str, value: float) -> None:
    for attempt in attempts:
        attempt.logged[name] = float(value)


def _log_extra(attempts: list[Attempt], name: str, values: list[Any], also_metric: bool = False) -> None:
    for attempt, value in zip(attempts, values, strict=True):
        attempt.extras[name] = str(value)
        plain = value.tolist() if hasattr(value, "tolist") else value  # from numpy or torch
        if also_metric and isinstance(plain, numbers.Real):
            attempt.logged[name] = float(plain)


def _report_faulty_gold(problems: list[Problem]) -> None:
    golds = {problem.answer for problem in problems}
    if sum("\\" in gold for gold in golds if gold) > 1000:
        note("checking the gold answers with math-verify, at a few hundred a second.")
    missing = "is missing or a list, so the row is not scored"
    faults = {gold: missing if gold is None else fault_of(gold) for gold in golds}
    for fault, count in Counter(faults[problem.answer] for problem in problems).items():
        if fault:
            first = next(problem for problem in problems if faults[problem.answer] == fault)
            example = f"{first.origin}: {brief(first.answer, 60)}"
            warn(f"in {count:,} of {len(problems):,} rows, the gold answer {fault}. See {example}")
