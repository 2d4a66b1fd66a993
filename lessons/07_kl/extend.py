"""Lesson 07, extend. Check it with: python -m lessons check 07 extend

Then train with it: python train.py --algo lessons/07_kl/extend.py
"""

from dataclasses import replace

import torch
from torch import Tensor

from nanorl import Hyperparameters, Rollouts
from nanorl.losses.ppo import PPO


def global_advantages(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    """REINFORCE++: each token's reward-to-go, scaled to mean 0 and variance 1 over all the batch's actions.

    batch.reward is [rows, time], with the KL penalty already taken off each token. batch.mask marks the actions,
    and hp.gamma is the discount. You may import from nanorl.losses.reinforce and nanorl.losses.ppo.
    Returns [rows, time].
    """
    raise NotImplementedError


ALGORITHM = replace(PPO, advantages=global_advantages, critic=False, defaults={"mini_batches": 4, "kl_coef": 0.01})
