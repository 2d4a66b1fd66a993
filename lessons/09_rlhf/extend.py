"""Lesson 09, extend. Check it with: python -m lessons check 09 extend

Then train with it: python train.py --algo lessons/09_rlhf/extend.py
"""

from dataclasses import replace

import torch
from torch import Tensor

from nanorl import Hyperparameters, Rollouts
from nanorl.losses.reinforce import REINFORCE

BETA = 0.2


def soft_best(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    """Reward-weighted regression: imitate every answer, with a weight in proportion to exp(reward / BETA).

    The weights of a group add up to 1, and every token of an answer gets that answer's weight.
    batch.total_reward() is [prompts, group], and may be in the hundreds. batch.per_token takes that shape too.
    Returns [rows, time].
    """
    raise NotImplementedError


ALGORITHM = replace(REINFORCE, advantages=soft_best, compares_in_group=True, defaults={})
