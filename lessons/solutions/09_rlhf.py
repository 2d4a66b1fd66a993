"""Solutions to lesson 09. Each function takes the place of the one with its name."""

from torch import Tensor

from nanorl import Hyperparameters, Rollouts

BETA = 0.2


def best_of_n(p: Tensor, reward: Tensor, n: int) -> Tensor:
    no_better = (p * (reward <= reward[:, None])).sum(-1)
    return no_better**n - (no_better - p) ** n


def best(score: Tensor, k: int) -> Tensor:
    """The bug: argsort says which answer has each rank. Sorting that again says which rank each answer has."""
    rank = score.argsort(dim=-1, descending=True).argsort(dim=-1)
    return rank < k


def soft_best(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    return batch.per_token((batch.total_reward() / BETA).softmax(-1))
