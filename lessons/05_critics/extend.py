"""Lesson 05, extend. Check it with: python -m lessons check 05 extend

Then train with it: python train.py --algo lessons/05_critics/extend.py
"""

from dataclasses import replace

import torch
from torch import Tensor

from nanorl import Hyperparameters, Rollouts
from nanorl.losses.ppo import PPO, whiten


def k_step(reward: Tensor, value: Tensor, mask: Tensor, gamma: float, k: int) -> Tensor:
    """The k-step advantage: trust the next k rewards, and the critic from there on.

    reward, value: [rows, time], with 0 where mask is False.
    mask:          [rows, time], True on one unbroken run of tokens. k may be longer than the row.
    Returns [rows, time], with 0 where mask is False.
    """
    raise NotImplementedError


def two_step(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    return whiten(k_step(batch.reward, batch.old_value, batch.mask, hp.gamma, 2), batch.mask)


ALGORITHM = replace(PPO, advantages=two_step)
