"""Solutions to lesson 20. Each function takes the place of the one with its name."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl import Hyperparameters, Rollouts

EOS, PRICE = 1, 0.05


def vote_accuracy(answers: Tensor, gold: Tensor) -> Tensor:
    votes = (answers[..., None] == torch.arange(10)).sum(1)  # [problems, 10]
    winners = (votes == votes.amax(-1, keepdim=True)) & (votes > 0)
    gold_wins = winners.gather(1, gold[:, None])[:, 0]
    return gold_wins / winners.sum(-1).clamp(min=1)


def process_rewards(digits: Tensor, totals: Tensor) -> Tensor:
    before = F.pad(totals[:, :-1], (1, 0))
    return ((before + digits) % 10 == totals).float()


def rewards(completions: Tensor, right: Tensor, price: float) -> Tensor:
    """The bug: padding is token 0, like THINK. So every finished row paid the same, however early it stopped."""
    thoughts = ((completions == EOS).cumsum(-1) == 0).sum(-1)
    return right - price * thoughts


def cheaper_when_hard(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    score, length = batch.by_group(batch.score), batch.by_group(batch.acted.sum(-1))
    reward = score - PRICE * score.mean(-1, keepdim=True) * length
    return batch.per_token(reward - reward.mean(-1, keepdim=True))
