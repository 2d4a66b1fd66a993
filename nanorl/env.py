"""Environments: the other half of an episode.

The environment shows a prompt. The policy writes an action, which is some tokens. The environment answers
with an observation, or ends the episode. One action is one turn. All of this is in token ids, so that no sampled
token is ever decoded and encoded again.

A question is an environment with one turn. Tool use and games have several: those involve text, so they are in
tasks/envs.py. Reward functions read whole batches of finished episodes, so collect.py has them scored afterwards.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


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
    max_new_tokens = 2**31  # its own limit on the completion, which counts if it is below the sampler's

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
