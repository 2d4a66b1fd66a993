"""Lesson 10, extend. Check it with: python -m lessons check 10 extend

Then train with it: python train.py --algo lessons/10_grpo/extend.py
"""

from dataclasses import replace

import torch
from torch import Tensor

from nanorl import Hyperparameters, Rollouts
from nanorl.losses.grpo import GRPO
from nanorl.losses.ppo import token_mean


def batch_scaled(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    """A = (R - the mean of its group) / (the standard deviation of all the batch's rewards + 1e-6).

    batch.total_reward() is [prompts, group], and batch.per_token takes that shape.
    You may import from nanorl.losses.reinforce.
    Returns [rows, time], which is exactly 0 in a tied group.
    """
    raise NotImplementedError


ALGORITHM = replace(GRPO, advantages=batch_scaled, weights=token_mean)
