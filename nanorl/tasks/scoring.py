"""Calling the reward functions on a batch of episodes, with the arguments that TRL would give them."""

import functools
import math
import numbers
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from nanorl import limits
from nanorl.answers.check import fault_of
from nanorl.data.problems import FROM_A_SEED, Problem
from nanorl.data.settings import TaskSettings
from nanorl.pretrained.chat import Prompt, as_answer, as_messages
from nanorl.rollouts import Episode
from nanorl.support.console import UserError, brief, note, speaks, warn
from nanorl.tasks.built_in_rewards import answer, environment, retool
from nanorl.tasks.envs import TextEnv, turn_count
from nanorl.tasks.hosting import Maker
from nanorl.tasks.reward_arguments import Arguments, required
from nanorl.tasks.reward_model import RewardModel
from nanorl.tasks.rewards import Reward, RewardSpec, load_rewards

Log = dict[str, Any]


@dataclass(frozen=True)
class Rewards:
    functions: list[Reward] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # of all the data, so that every batch has the same arguments
    checks_answers: bool = False  # false where an environment is the only judge
    max_steps: int = 0  # of the run, which a function may ask for

    @property
    def models(self) -> list[RewardModel]:
        return [reward.function for reward in self.functions if isinstance(reward.function, RewardModel)]

    def score(self, envs: Sequence[TextEnv], episodes: Sequence[Episode], step: int) -> None:
        """An episode's reward is the weighted sum of the functions' values. None does not apply, and is not a zero."""
        if not episodes:
            return
        logs = [episode.log for episode in episodes]
        arguments = self._arguments(envs, episodes, step)
        ours = arguments.ours
        correct = answer(ours["last_turn"], ours["gold"], ours["finished"]) if self.checks_answers else []
        for log, verdict in zip(logs, correct, strict=False):
            log["correct"] = verdict
        values = [correct if reward.function is answer else reward(arguments) for reward in self.functions]

        turn_weight = sum(reward.weight for reward in self.functions if reward.function is environment)
        for row, episode in enumerate(episodes):
            episode.turn_rewards = {end: turn_weight * reward for end, reward in episode.turn_rewards.items()}
            own = [(reward, column[row]) for reward, column in zip(self.functions, values, strict=True)]
            parts = [reward.weight * value for reward, value in own if value is not None]
            episode.reward = sum(parts) if parts else math.nan
            episode.log["reward"] = episode.reward if parts else None
            episode.log["rewards"] = {reward.name: value for reward, value in own}
            episode.reward_weights = {reward.name: reward.weight for reward, _ in own}

    def charge_cut_off(self, episodes: Sequence[Episode]) -> None:
        """An environment and a reward model need an ending. A function reads any text, so its verdict stands."""
        needs_an_ending = self.models or any(reward.function is environment for reward in self.functions)
        if needs_an_ending or any(_spares_the_cut_off(reward, episodes) for reward in self.functions):
            limits.charge_cut_off(episodes)
            for episode in episodes:
                if episode.log["reward"] is not None:
                    episode.log["reward"] = episode.reward

    def _arguments(self, envs: Sequence[TextEnv], episodes: Sequence[Episode], step: int) -> Arguments:
        logs, rules = [episode.log for episode in episodes], envs[0].rules
        prompts, texts = [log["prompt"] for log in logs], [log["completion"] for log in logs]

        def messages(row: int) -> list[dict[str, Any]]:
            return envs[row].messages(episodes[row]) or [as_answer(texts[row])]

        ours: dict[str, Any] = {
            "answer": [log["gold"] for log in logs],
            "prompts": prompts,
            "envs": envs,
            "episodes": episodes,
            # As in TRL: text for a text prompt, and messages for messages.
            "completions": [texts[row] if isinstance(prompts[row], str) else messages(row) for row in range(len(logs))],
            "transcript": texts,
            "last_turn": [last_turn(log) for log in logs],
            "turns": [turn_count(log) for log in logs],
            "max_new_tokens": rules.max_new_tokens,
            "completion_ids": [list(episode.completion) for episode in episodes],
            "finished": [episode.finished for episode in episodes],
            "gold": [log["gold"] for log in logs],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self.max_steps),
            "log_metric": functools.partial(_log_metric, logs),
            "log_extra": functools.partial(_log_extra, logs),
        }
        reshaped = {"prompts": prompts, "completions": ours["completions"]}
        if rules.settings.reward_input == "text":
            reshaped = {"prompts": list(map(_as_text, prompts)), "completions": texts}
        elif rules.settings.reward_input == "messages":
            reshaped = {"prompts": list(map(as_messages, prompts)), "completions": [*map(messages, range(len(logs)))]}
        columns = {name: [env.problem.columns.get(name) for env in envs] for name in self.columns}
        origins = [env.problem.place + (f" with the seed {env.host.seed}" if env.host else "") for env in envs]
        return Arguments(ours, reshaped, columns, origins)


def choose_rewards(
    specs: Sequence[RewardSpec],
    settings: TaskSettings,
    problems: list[Problem],
    maker: Maker | None,
    needed: bool,
    has_teacher: bool,
) -> Rewards:
    """Load the rewards, and check them against the data.

    Without any, the gold answers are the reward, unless an environment pays or there is a teacher to learn from.
    """
    has_gold = any(problem.answer is not None for problem in problems)
    is_paid = maker is not None and maker.pays
    by_default = ["answer"] if (has_gold or needed) and not (is_paid or has_teacher) else []
    rewards = load_rewards(specs or by_default)
    columns = sorted({name for problem in problems for name in problem.columns})
    for argument, column in settings.pairs("reward_arg").items():
        if all(problem.columns.get(argument) is None for problem in problems):
            others = [name for name in columns if name != argument]
            raise UserError(
                f"--reward-arg {argument}={column}: no row has {column}. The columns are {others}, and gold."
            )
    weights = [reward.weight for reward in rewards if reward.function is environment]
    if weights and not is_paid:
        raise UserError("--reward environment needs --env, or a class in --tools that has get_reward.")
    rewards = [reward for reward in rewards if reward.function is not environment]
    if any(reward.function in (answer, retool) for reward in rewards):
        _check_gold(problems, columns)
    for reward in rewards:
        reward.check_arguments({*columns, "answer"} if has_gold else columns)
        if "environments" in required(reward.function) and not (maker or "environments" in columns):
            raise UserError(f"the reward {reward.name} needs environments. Give --env, or a class in --tools.")
    checks_answers = bool(rewards) or not is_paid
    weight = sum(weights) if weights else 1.0
    if is_paid and weight:
        rewards = [replace(each, name="environment_2") if each.name == "environment" else each for each in rewards]
        rewards.insert(0, Reward("environment", environment, weight))
    if is_paid and not (rewards or has_teacher):
        raise UserError("--reward environment@0 leaves no reward. Add another --reward, or use --algo distill.")
    return Rewards(rewards, columns, checks_answers)


def _check_gold(problems: list[Problem], columns: list[str]) -> None:
    golds = {problem.answer for problem in problems}
    if problems[0] is FROM_A_SEED:
        raise UserError(
            "without --data there are no gold answers. Give your own --reward, or add a get_reward method to "
            "your class of tools. If the class has Gymnasium's interface, give it to --env."
        )
    if golds == {None}:
        raise UserError(
            f"the data has no gold answers to score with: besides the prompt, its columns are {columns}. "
            "Name one with --answer-column, or give --reward a file.py:function or a reward model."
        )
    if not speaks():
        return
    if sum("\\" in gold for gold in golds if gold) > 1000:
        note("checking the gold answers with math-verify, at a few hundred a second.")
    missing = "is missing or a list, so the row is not scored"
    faults = {gold: missing if gold is None else fault_of(gold) for gold in golds}
    for fault, count in Counter(faults[problem.answer] for problem in problems).items():
        if fault:
            first = next(problem for problem in problems if faults[problem.answer] == fault)
            example = f"{first.origin}: {brief(first.answer, 60)}"
            warn(f"in {count:,} of {len(problems):,} rows, the gold answer {fault}. See {example}")


def _spares_the_cut_off(reward: Reward, episodes: Sequence[Episode]) -> bool:
    """A function that finds no answer gives 0 or None. That is no verdict, and is a gain if it charges for answers."""
    values = [
        (episode.finished, reward.weight * (episode.log["rewards"][reward.name] or 0.0))
        for episode in episodes
        if episode.log["reward"] is not None
    ]
    return (False, 0.0) in values and any(finished and value < 0 for finished, value in values)


def last_turn(log: Log) -> str:
    return log["last_turn" if "last_turn" in log else "completion"]


def _as_text(prompt: Prompt) -> str:
    """Without the system message, which a text prompt does not hold either."""
    return "\n\n".join(message["content"] for message in as_messages(prompt) if message["role"] != "system")


def _log_metric(logs: list[Log], name: str, value: float) -> None:
    for log in logs:
        log.setdefault("logged", {})[name] = float(value)


def _log_extra(logs: list[Log], name: str, values: list[Any], also_metric: bool = False) -> None:
    for log, value in zip(logs, values, strict=True):
        log.setdefault("extras", {})[name] = str(value)
        plain = value.tolist() if hasattr(value, "tolist") else value  # from numpy or torch
        if also_metric and isinstance(plain, numbers.Real):
            _log_metric([log], name, float(plain))
