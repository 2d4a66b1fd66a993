"""The `Task` that the core is given: problems in text, an environment for each episode, and the rewards."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from nanorl.collect import Group
from nanorl.data.problems import Problem
from nanorl.rollouts import Episode
from nanorl.support import guest
from nanorl.support.console import brief
from nanorl.tasks.demonstrations import Posed
from nanorl.tasks.envs import Game, Rules, TextEnv, ToolsWithState, ToolUse
from nanorl.tasks.scoring import Rewards


@dataclass(frozen=True)
class TextTask:
    rows: list[Posed]
    rules: Rules
    rewards: Rewards
    name: str = ""  # if the run has others

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def problems(self) -> list[Problem]:
        return [row.problem for row in self.rows]

    @property
    def given(self) -> list[list[Episode]]:
        """The data's own episodes: a demonstration or a pair for each problem."""
        return [[replace(episode, log=self._label | episode.log) for episode in row.given] for row in self.rows]

    @property
    def _label(self) -> dict[str, str]:
        return {"task": self.name} if self.name else {}

    def sets(self) -> list["TextTask"]:
        """What is scored apart: each file of several. A task that has a name is scored as a whole."""
        by_name = itertools.groupby(self.rows, lambda row: self.name or row.problem.eval_set)
        return [replace(self, name=name, rows=list(rows)) for name, rows in by_name]

    def groups(self, seed: int) -> list[Group]:
        """For an evaluation. Each has the same random numbers every time, so only the model can change its figures."""
        return [Group(index, index, env_seed=index, sampler_seed=f"{seed}/eval/{index}") for index in range(len(self))]

    def env(self, problem: int, seed: int) -> TextEnv:
        rules, row = self.rules, self.rows[problem]
        if rules.maker:
            return (ToolsWithState if rules.toolbox else Game)(rules, row.problem, rules.maker, seed)
        return (ToolUse if rules.toolbox else TextEnv)(rules, row.problem, row.prompt)

    def score(self, envs: Sequence[Any], episodes: Sequence[Episode], step: int) -> None:
        chat = self.rules.chat
        first_prompts: dict[int, Any] = {}
        for env, episode in zip(envs, episodes, strict=True):
            first, prompt = first_prompts.setdefault(episode.group, env.log["prompt"]), env.log["prompt"]
            if prompt != first:
                raise env.host.error(
                    f"reset gave {brief(first)}, and then {brief(prompt)}. The episodes of a group are "
                    "compared, so they need the same prompt. Take every random choice from the seed"
                )
            text = chat.text(episode.completion, episode.told)
            episode.log = self._label | env.log
            episode.log |= {"completion": text, "finished": episode.finished, "gold": env.problem.answer}
            if episode.told:  # what the policy wrote after the last observation
                episode.log["last_turn"] = chat.text(episode.completion[max(episode.told) + 1 :])
        self.rewards.score(envs, episodes, step)

    def charge_cut_off(self, episodes: Sequence[Episode]) -> None:
        if self.rules.settings.cut_off_reward == "lowest":
            self.rewards.charge_cut_off(episodes)

    @contextmanager
    def playing(self) -> Iterator[None]:
        maker = self.rules.maker
        with guest.settings_kept(), maker.playing() if maker else nullcontext():  # tools and games may change settings
            yield
