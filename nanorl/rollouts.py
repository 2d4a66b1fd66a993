"""The one batch type. A row is a prompt, then its completion, then padding.

In every [rows, time] tensor, position t describes token t: its log-prob, its reward, its advantage.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(eq=False)
class Episode:
    """One row, as plain lists, while it is being written."""

    prompt: list[int]
    group: int = 0
    completion: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)  # one for each token of the completion
    finished: bool = False
    told: set[int] = field(default_factory=set)  # the places in the completion that a tool wrote

    @property
    def acted(self) -> list[bool]:
        return [place not in self.told for place in range(len(self.completion))]


@dataclass(frozen=True, kw_only=True)
class Rollouts:
    # Recorded by the sampler.
    tokens: Tensor  # [rows, time]
    acted: Tensor  # [rows, time]: the policy chose this token. True for the stop token too.
    sampler_logp: Tensor  # [rows, time]
    prompt_length: Tensor  # [rows]
    length: Tensor  # [rows]: prompt and completion together
    finished: Tensor  # [rows]: it ended with a stop token, and not at the length limit
    group: Tensor  # [rows]: neighbours with the same number answer the same prompt
    # Zeros until the loop fills them in.
    score: Tensor  # [rows]: what the reward functions said; NaN where none applied
    greedy_score: Tensor  # [rows]: the score of the greedy answer to this row's prompt (ReMax)
    ignored: Tensor  # [rows]: this row stays out of the loss
    reward: Tensor  # [rows, time]: the score on the last action, less any penalties
    old_logp: Tensor  # [rows, time]: under the policy as it was before this batch's updates
    ref_logp: Tensor  # [rows, time]: under the reference model
    old_value: Tensor  # [rows, time]: what the critic expected just before this token was chosen
    value_target: Tensor  # [rows, time]: what it should have expected
    advantage: Tensor  # [rows, time]
    weight: Tensor  # [rows, time]: this token's share of the loss

    @staticmethod
    def of(episodes: Sequence[Episode], device: torch.device, dtype: torch.dtype = torch.float32) -> "Rollouts":
        time = max(len(e.prompt) + len(e.completion) for e in episodes)

        def padded(rows: list[list[Any]], dtype: torch.dtype) -> Tensor:
            return torch.tensor([row + [0] * (time - len(row)) for row in rows], device=device, dtype=dtype)

        logp = padded([[0.0] * len(e.prompt) + e.logp for e in episodes], dtype)
        per_token = ("reward", "old_logp", "ref_logp", "old_value", "value_target", "advantage", "weight")
        return Rollouts(
            tokens=padded([e.prompt + e.completion for e in episodes], torch.long),
            acted=padded([[False] * len(e.prompt) + e.acted for e in episodes], torch.bool),
            sampler_logp=logp,
            prompt_length=torch.tensor([len(e.prompt) for e in episodes], device=device),
            length=torch.tensor([len(e.prompt) + len(e.completion) for e in episodes], device=device),
            finished=torch.tensor([e.finished for e in episodes], device=device),
            group=torch.tensor([e.group for e in episodes], device=device),
            score=logp.new_zeros(len(episodes)),
            greedy_score=logp.new_zeros(len(episodes)),
            ignored=logp.new_zeros(len(episodes), dtype=torch.bool),
            **{name: torch.zeros_like(logp) for name in per_token},
        )

    @staticmethod
    def join(batches: Sequence["Rollouts"]) -> "Rollouts":
        time = max(batch.tokens.shape[1] for batch in batches)
        padded = [batch._map(lambda x: F.pad(x, (0, time - x.shape[1])) if x.ndim == 2 else x) for batch in batches]
        return Rollouts(**{f.name: torch.cat([getattr(b, f.name) for b in padded]) for f in fields(Rollouts)})

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Tensor) -> "Rollouts":
        return self._map(lambda x: x[rows])

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Rollouts":
        return Rollouts(**{f.name: change(getattr(self, f.name)) for f in fields(self)})

    @property
    def mask(self) -> Tensor:  # [rows, time]: the tokens that we learn from
        return self.acted & ~self.ignored[:, None]

    @property
    def groups(self) -> int:
        return len(self.group.unique_consecutive())

    def by_group(self, per_row: Tensor) -> Tensor:  # [rows] -> [prompts, group]
        return per_row.view(self.groups, -1)

    def per_token(self, per_row: Tensor) -> Tensor:  # [rows] or [prompts, group] -> [rows, time]
        return torch.where(self.mask, per_row.reshape(-1, 1), 0.0)

    def total_reward(self) -> Tensor:  # [prompts, group]; NaN for a row without a score
        return self.by_group(torch.where(self.score.isnan(), torch.nan, self.reward.sum(-1)))

    def split(self, parts: int) -> list["Rollouts"]:
        """Mini-batches: whole groups, shared out as evenly as they go."""
        rows = self.by_group(torch.arange(len(self), device=self.tokens.device))
        return [self[part.flatten()] for part in rows.tensor_split(min(parts, self.groups))]
