"""Environments: the other half of an episode.

The environment shows a prompt. The policy writes an action, which is some tokens. The environment answers
with an observation, or ends the episode. One action is one turn. All of this is in token ids, so that no sampled
token is ever decoded and encoded again.

A question is an environment with one turn. Tool use has several, and so has a game that the user has written in
text. Reward functions read whole batches of finished episodes, so collect.py calls them afterwards.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nanorl.data.settings import TaskSettings
    from nanorl.pretrained.tokenizer import Prompt, Tokenizer
    from nanorl.tasks.games import Game
    from nanorl.tasks.hosting import Record
    from nanorl.tools.functions import Call
    from nanorl.tools.toolbox import Toolbox


@dataclass(frozen=True, kw_only=True)
class Step:
    """The environment's answer to one action. The names are Gymnasium's."""

    observation: Sequence[int] = ()  # what the policy reads before its next turn
    reward: float | None = None
    terminated: bool = False  # the episode has reached its own end
    truncated: bool = False  # a limit has cut it off


class Env:
    """Every episode has an instance of its own."""

    slow = False  # `step` may take a while, so it runs in a thread while other episodes go on
    # For the reward functions and the logs.
    calls: "list[Call] | None" = None
    record: "Record | None" = None

    def reset(self) -> list[int]:
        """Start the episode, and return its prompt."""
        raise NotImplementedError

    def ends_turn(self, action: list[int]) -> bool:
        """Whether this action is complete. The sampler asks after every token."""
        raise NotImplementedError

    def step(self, action: list[int]) -> Step:
        raise NotImplementedError


class OneTurn(Env):
    """A question. The policy answers until it writes an EOS (stop) token, and that ends the episode."""

    def __init__(self, prompt: list[int], stop_ids: Collection[int]) -> None:
        self.prompt = prompt
        self.stop_ids = frozenset(stop_ids)

    def reset(self) -> list[int]:
        return self.prompt

    def ends_turn(self, action: list[int]) -> bool:
        return action[-1] in self.stop_ids

    def step(self, action: list[int]) -> Step:
        return Step(terminated=True)


class Dialogue(Env):
    """A game with Gymnasium's interface, whose observations and actions are text. Each turn ends with an EOS token."""

    def __init__(
        self,
        game: "Game",  # the user's object, behind our checks
        encode_prompt: "Callable[[Prompt], list[int]]",
        tokenizer: "Tokenizer",
        settings: "TaskSettings",
    ) -> None:
        self.game = game
        self.encode_prompt = encode_prompt
        self.tokenizer = tokenizer
        self.settings = settings
        self.record = game.record
        self.slow = True  # any game may turn out to be slow; `ends_turn` puts in what has been measured
        self.turn = 0

    def reset(self) -> list[int]:
        return self.encode_prompt(self.game.reset())

    def ends_turn(self, action: list[int]) -> bool:
        self.slow = self.game.maker.is_slow
        return action[-1] in self.tokenizer.stop_ids

    def step(self, action: list[int]) -> Step:
        # The game reads a decoded copy of the action. The episode keeps the tokens as they were sampled.
        observation, reward, terminated, truncated = self.game.step(self.tokenizer.text(action))
        self.turn += 1
        if terminated or truncated or self.turn == self.settings.max_turns:
            return Step(reward=reward, terminated=terminated, truncated=not terminated)
        return Step(observation=self.tokenizer.encode_observation(observation, self.settings.raw), reward=reward)


class ToolUse(OneTurn):
    """A question with tools. A tool call ends the turn too, and the tool's reply is the next observation."""

    def __init__(self, prompt: list[int], toolbox: "Toolbox", max_new_tokens: int) -> None:
        super().__init__(prompt, toolbox.tokenizer.stop_ids)
        self.toolbox = toolbox
        self.slow = toolbox.is_slow
        self.tokens_left = max_new_tokens
        self.turn = 0
        self.calls: list[Call] = []  # those that were run, with their results

    def ends_turn(self, action: list[int]) -> bool:
        has_call = bool(self.toolbox.calls_in(action))
        self.slow = has_call and self.toolbox.is_slow  # a final answer has nothing to wait for
        return has_call or super().ends_turn(action)

    def step(self, action: list[int]) -> Step:
        self.turn += 1
        self.tokens_left -= len(action)
        calls = self.toolbox.calls_in(action)
        if not calls:  # this was the final answer
            return Step(terminated=True)
        if self.turn >= self.toolbox.max_turns or self.tokens_left < 2:
            return Step(truncated=True)
        results, reply = self.toolbox.run(calls, self.turn, self.tokens_left)
        self.calls += results
        self.tokens_left -= len(reply)
        if not reply or self.tokens_left < 1:  # there is nothing to read, or no room to answer afterwards
            return Step(truncated=True)
        return Step(observation=reply)
