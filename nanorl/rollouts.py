"""The one batch type. A row is a prompt, then its completion, then padding.

In every [rows, time] tensor, position t describes token t: its log-prob, its reward, its advantage.
A group is consecutive rows with the same prompt.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanorl.support.console import UserError
from nanorl.support.tensors import by_name, cells, cut, flat, join, one_per_row, shared, spread

MAX_REWARD = 1e15  # the squares of larger ones may overflow float32, as in a standard deviation


@dataclass(eq=False)
class Episode:
    """One attempt at a problem, in plain lists. It becomes one row of a batch."""

    prompt: list[int]
    group: int = 0
    completion: list[int] = field(default_factory=list)  # actions and observations, in the order that they came
    logp: list[float] = field(default_factory=list)  # one for each token of the completion, if it was sampled
    finished: bool = False  # it reached its own end, and was not cut off by a limit
    told: set[int] = field(default_factory=set)  # the positions in the completion that hold observation tokens
    reward: float | None = None  # the sum of the environment's rewards. A task then sets the total, or NaN if none.
    turn_rewards: dict[int, float] = field(default_factory=dict)  # the environment's, by each turn's last position
    entropy: list[float] = field(default_factory=list)  # one for each action token, if the sampler has recorded it
    log: dict[str, Any] = field(default_factory=dict)  # its line of samples.jsonl, which the metrics read too
    truncated: bool = False  # its environment cut it off, as a limit on turns does
    temperature: float = 1.0  # that of `logp`
    problem: int = -1  # its index in the data, if it came from there
    reward_weights: dict[str, float] = field(default_factory=dict)  # of the values in log["rewards"]

    @property
    def acted(self) -> list[bool]:
        return [position not in self.told for position in range(len(self.completion))]

    @property
    def action_count(self) -> int:
        return len(self.completion) - len(self.told)

    def append_action(self, token: int, logp: float) -> None:
        self.completion.append(token)
        self.logp.append(logp)

    def append_reward(self, reward: float) -> None:
        """For the turn that has just ended."""
        self.turn_rewards[len(self.completion) - 1] = reward
        self.reward = math.fsum(self.turn_rewards.values())

    def append_observation(self, tokens: list[int]) -> None:
        for token in tokens:
            self.told.add(len(self.completion))
            self.completion.append(token)
            self.logp.append(0.0)


@dataclass(frozen=True, kw_only=True, init=False)
class Rollouts:
    # Recorded by the sampler.
    tokens: Tensor  # [rows, time]
    acted: Tensor  # [rows, time]: the policy chose this token. True for the EOS (stop) token too.
    sampler_logp: Tensor  # [rows, time]: NaN for the actions of an Episode without `logp`
    prompt_length: Tensor  # [rows]
    length: Tensor  # [rows]: prompt and completion together
    finished: Tensor  # [rows]: it reached its own end, and was not cut off by a limit
    group: Tensor  # [rows]: a number that the rows of a group share
    turn_reward: Tensor | None = None  # [rows, time]: the environment's reward for each turn, on its last action token
    sampler_entropy: Tensor | None = None  # [rows, time]: only engine/scheduler.py records it
    temperature: float | None = 1.0  # that of `sampler_logp`; None if the rows differ in it
    # Filled in by collect.py.
    score: Tensor  # [rows]: the episode's total reward; NaN where no reward applied
    rewards: dict[str, Tensor]  # [rows] each: one reward's own value, without its weight; NaN where it gave none
    reward_weights: dict[str, Tensor]  # [rows] each
    task: np.ndarray  # [rows]: the name of this row's task, or "" if the run names none
    problem: Tensor  # [rows]: this row's index in `dataset`
    dataset: Sequence[Any] = field(default=(), repr=False)  # all the source's problems, as text
    step: int = 0  # the training step that this batch is for, counted from 1
    collected_with: dict[str, Any] | None = None  # the source's settings, which the trainer checks against its own
    # Filled in by loop.py. The old policy is the policy as it was before this batch's updates.
    ignored: Tensor  # [rows]: this row stays out of the loss
    reward: Tensor  # [rows, time]: `placed_score`, minus any penalties
    old_logp: Tensor  # [rows, time]: under the old policy; the sampler's, until the trainer has its own
    advantage: Tensor  # [rows, time]
    weight: Tensor  # [rows, time]: this token's share of the loss
    extras: dict[str, Tensor]  # an algorithm's own, from `with_extras`
    # Only for an algorithm that asks for them. Read them through the properties below, such as `batch.ref_logp`.
    recorded_entropy: Tensor | None = None
    recorded_ref_logp: Tensor | None = None
    recorded_teacher_logp: Tensor | None = None
    recorded_old_value: Tensor | None = None
    recorded_value_target: Tensor | None = None
    recorded_greedy_score: Tensor | None = None

    def __init__(self, **fields: Any) -> None:
        """Like any dataclass's, but `replace(batch, ref_logp=x)` sets `recorded_ref_logp`."""
        for name in fields.keys() - self.__dataclass_fields__.keys():
            if f"recorded_{name}" not in self.__dataclass_fields__:
                raise TypeError(f"Rollouts has no field {name}")
            fields[f"recorded_{name}"] = fields.pop(name)
        vars(self).update(fields)

    @staticmethod
    def of(episodes: Sequence[Episode], device: torch.device, dtype: torch.dtype = torch.float32) -> "Rollouts":
        """Pad the episodes into one batch. The rewards, advantages and weights are zero until loop.py sets them."""
        lengths = [len(e.prompt) + len(e.completion) for e in episodes]
        length = torch.tensor(lengths, device=device)
        prompt_length = torch.tensor([len(e.prompt) for e in episodes], device=device)
        time = torch.arange(max(lengths), device=device)
        in_row = time < length[:, None]  # [rows, time]
        position = time - prompt_length[:, None]  # [rows, time]: within the completion

        acted = in_row & (position >= 0)
        acted[cells([e.told for e in episodes], prompt_length)] = False
        has_logp = (position >= 0) & (position < length.new_tensor([len(e.logp) for e in episodes])[:, None])
        sampler_logp = spread([e.logp for e in episodes], has_logp, dtype)
        has_entropy = all(len(e.entropy) == e.action_count for e in episodes)
        turn_reward = torch.zeros_like(sampler_logp)
        turn_ends = cells([e.turn_rewards.keys() for e in episodes], prompt_length)
        turn_reward[turn_ends] = flat([list(e.turn_rewards.values()) for e in episodes], dtype, device)

        zeros = {name: torch.zeros_like(sampler_logp) for name in ("reward", "advantage", "weight")}
        return Rollouts(
            tokens=spread((e.prompt + e.completion for e in episodes), in_row, torch.int64),
            acted=acted,
            sampler_logp=sampler_logp.masked_fill(acted & ~has_logp, math.nan),
            sampler_entropy=spread([e.entropy for e in episodes], acted, dtype) if has_entropy else None,
            temperature=shared(e.temperature for e in episodes),
            old_logp=sampler_logp,
            prompt_length=prompt_length,
            length=length,
            finished=torch.tensor([e.finished for e in episodes], device=device),
            group=torch.tensor([e.group for e in episodes], device=device),
            turn_reward=turn_reward,
            score=sampler_logp.new_tensor([e.reward or 0.0 for e in episodes]),
            rewards=by_name([e.log.get("rewards", {}) for e in episodes], like=sampler_logp),
            reward_weights=by_name([e.reward_weights for e in episodes], like=sampler_logp),
            task=np.array([e.log.get("task", "") for e in episodes]),
            problem=torch.tensor([e.problem for e in episodes], device=device),
            ignored=sampler_logp.new_zeros(len(episodes), dtype=torch.bool),
            extras={},
            **zeros,
        )

    @staticmethod
    def join(batches: Sequence["Rollouts"]) -> "Rollouts":
        """The rows of all the batches, in order."""
        tokens = [batch.tokens for batch in batches]
        joined = {name: join([getattr(batch, name) for batch in batches], tokens) for name in batches[0]._per_row()}
        return replace(batches[0], temperature=shared(batch.temperature for batch in batches), **joined)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Tensor) -> "Rollouts":
        return replace(self, **{name: cut(value, rows) for name, value in self._per_row().items()})

    def _per_row(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name != "collected_with"}
        return {name: value for name, value in values.items() if isinstance(value, Tensor | np.ndarray | dict)}

    def with_extras(self, **tensors: Tensor) -> "Rollouts":  # [rows, ...] each
        """Add tensors of your own to `extras`. They are cut into mini-batches and micro-batches with the rest."""
        added = {name: one_per_row(name, tensor, self.tokens) for name, tensor in tensors.items()}
        return replace(self, extras=self.extras | added)

    @property
    def mask(self) -> Tensor:  # [rows, time]: the tokens that we learn from
        return self.acted & ~self.ignored[:, None]

    @property
    def old_entropy(self) -> Tensor:  # [rows, time]: how unsure the old policy was when it chose this token
        return _known(self.recorded_entropy, "old_entropy before the loss", "needs_entropy")

    @property
    def ref_logp(self) -> Tensor:  # [rows, time]: under the reference model
        return _known(self.recorded_ref_logp, "ref_logp", "reference")

    @property
    def teacher_logp(self) -> Tensor:  # [rows, time]
        return _known(self.recorded_teacher_logp, "teacher_logp", "teacher")

    @property
    def old_value(self) -> Tensor:  # [rows, time]: what the critic expected just before this token was chosen
        return _known(self.recorded_old_value, "old_value", "critic")

    @property
    def value_target(self) -> Tensor:  # [rows, time]: what it should have expected
        return _known(self.recorded_value_target, "value_target", "critic")

    @property
    def greedy_score(self) -> Tensor:  # [rows]: the score of the greedy answer to this row's prompt (ReMax)
        return _known(self.recorded_greedy_score, "greedy_score", "greedy_baseline")

    @property
    def starts_group(self) -> Tensor:  # [rows]
        """A new group starts where the group number changes, and also wherever the prompt does."""
        time = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        prompts = self.tokens.where(time < self.prompt_length[:, None], -1)
        starts = torch.ones_like(self.finished)
        starts[1:] = (self.group[1:] != self.group[:-1]) | (prompts[1:] != prompts[:-1]).any(-1)
        return starts

    @property
    def groups(self) -> int:
        return int(self.starts_group.sum())

    def by_group(self, per_row: Tensor) -> Tensor:  # [rows] -> [prompts, group]
        starts = self.starts_group
        size = len(self) // int(starts.sum())
        if len(self) % size or not starts[::size].all():
            raise UserError("the groups of this batch have different sizes. Give each prompt the same number of rows.")
        return per_row.view(-1, size)

    def per_token(self, per_row: Tensor) -> Tensor:  # [rows] or [prompts, group] -> [rows, time]
        return torch.where(self.mask, per_row.reshape(-1, 1), 0.0)

    def placed_score(self) -> Tensor:  # [rows, time]
        """Each turn's reward stays where it was earned. The rest of the score goes on the policy's last token."""
        earned = torch.zeros_like(self.reward) if self.turn_reward is None else self.turn_reward
        return earned + on_last_action(self.score.nan_to_num(0.0) - earned.sum(-1), self.acted)

    def total_reward(self) -> Tensor:  # [prompts, group]; NaN for a row without a score
        """The sum of `reward`. Adding only the penalties to the score keeps equal scores equal, despite rounding."""
        return self.by_group(self.score + (self.reward.sum(-1) - self.placed_score().sum(-1)))

    def split(self, parts: int) -> list["Rollouts"]:
        """Mini-batches: whole groups, shared out as evenly as they go."""
        group_of_row = self.starts_group.cumsum(0)
        shares = group_of_row.unique().tensor_split(min(parts, self.groups))
        return [self[torch.isin(group_of_row, share)] for share in shares]


def on_last_action(amount: Tensor, acted: Tensor) -> Tensor:  # [rows], [rows, time] -> [rows, time]
    """A completion is paid when it ends: on the last token that the policy chose."""
    last = acted & (acted.cumsum(-1) == acted.sum(-1, keepdim=True))
    return torch.where(last, amount[:, None], 0.0)


def _known(recorded: Tensor | None, name: str, need: str) -> Tensor:
    if recorded is None:
        raise UserError(
            f"to read batch.{name}, an Algorithm must set {need}=True. In a loop of your own, put it into the batch "
            "with dataclasses.replace. `keep` can never read what the trainer records."
        )
    return recorded
