"""Solutions to lesson 03. Each function takes the place of the one with its name."""

import torch
from torch import Tensor

from nanorl import Hyperparameters, Rollouts

PRAISE = 0.1


def reinforce_loss(logp: Tensor, acted: Tensor, reward: Tensor) -> Tensor:
    return -(reward * logp.where(acted, 0.0).sum(-1)).mean()


def rewards(answers: Tensor, gold: Tensor) -> Tensor:
    """The bug: `repeat` gives a b c a b c, where the rows run a a b b c c."""
    return (answers == gold.repeat_interleave(len(answers) // len(gold))).float()


def weighted_advantages(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    return batch.per_token(torch.where(batch.score == 1, PRAISE, -1.0))
