"""Solutions to lesson 11. Each function takes the place of the one with its name."""

import torch
from torch import Tensor


def shape_and_filter(score: Tensor, length: Tensor, limit: int, buffer: int) -> tuple[Tensor, Tensor]:
    reward = score - ((length - (limit - buffer)) / buffer).clamp(min=0)
    return reward, score.amax(-1) > score.amin(-1)


def entropy(logits: Tensor) -> Tensor:
    """The bug: a tiny p rounds to 0, and 0 * log 0 is NaN. So work in float32, in logs, and keep those finite."""
    logp = logits.float().log_softmax(-1).clamp(min=-1e4)
    return -(logp.exp() * logp).sum(-1)


def length_bonus(score: Tensor, length: Tensor) -> Tensor:
    shortest, longest = length.aminmax(dim=-1, keepdim=True)
    bonus = torch.where(longest > shortest, 0.5 - (length - shortest) / (longest - shortest), 0.0)
    return torch.where(score == 1, bonus, bonus.clamp(max=0))
