"""Solutions to lesson 10. Each function takes the place of the one with its name."""

import torch
from torch import Tensor

from nanorl import Hyperparameters, Rollouts
from nanorl.losses.reinforce import centred


def loss_weights(mask: Tensor, kind: str, limit: int) -> Tensor:
    rows, length = mask.any(-1).sum(), mask.sum(-1, keepdim=True)
    divisors = {"sequence": rows * length, "token": length.sum(), "constant": rows * limit}
    return mask / divisors[kind].clamp(min=1)


def advantages(reward: Tensor) -> Tensor:
    """The bug: the mean of equal floats may be off by one rounding, and the division made that as large as a signal."""
    tied = reward.amax(-1, keepdim=True) == reward.amin(-1, keepdim=True)
    return torch.where(tied, 0.0, reward - reward.mean(-1, keepdim=True)) / (reward.std(-1, keepdim=True) + 1e-8)


def batch_scaled(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    reward = batch.total_reward()
    return batch.per_token(centred(reward) / (reward.std() + 1e-6))
