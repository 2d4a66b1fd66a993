"""Solutions to lesson 04. Each function takes the place of the one with its name."""

import torch
from torch import Tensor


def returns(reward: Tensor, mask: Tensor, gamma: float) -> Tensor:
    result, later = torch.zeros_like(reward), torch.zeros_like(reward[:, 0])
    for t in reversed(range(reward.shape[1])):
        later = torch.where(mask[:, t], reward[:, t] + gamma * later, later)
        result[:, t] = later
    return result.where(mask, 0.0)


def advantages(scores: list[float | None]) -> Tensor:
    """The bug: no score became 0, which beats every negative score. Such rows must stay out, of the mean too."""
    reward = torch.tensor([torch.nan if score is None else score for score in scores])
    return (reward - reward.nanmean()).nan_to_num(0.0)


def best_baselines(reward: Tensor, g: Tensor) -> Tensor:
    size = g.square().sum(-1)
    return (reward @ size - reward * size) / (size.sum() - size)
