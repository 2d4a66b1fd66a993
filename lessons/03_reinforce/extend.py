"""Lesson 03, extend. Check it with: python -m lessons check 03 extend

Then train with it: python train.py --algo lessons/03_reinforce/extend.py
"""

from dataclasses import replace

import torch
from torch import Tensor

from nanorl import Hyperparameters, Rollouts
from nanorl.losses.reinforce import REINFORCE

PRAISE = 0.1


def weighted_advantages(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    """W-REINFORCE: every token of a right answer gets PRAISE, and every token of a wrong one gets -1.

    batch.score is [rows]: 1 for a right answer and 0 for a wrong one.
    Returns [rows, time]. batch.per_token(x) spreads x [rows] over each row's completion.
    """
    raise NotImplementedError


ALGORITHM = replace(REINFORCE, advantages=weighted_advantages, defaults={})
