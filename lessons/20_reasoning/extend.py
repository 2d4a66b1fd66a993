"""Lesson 20, extend. Check it with: python -m lessons check 20 extend

Then train with it: python train.py --task think --algo lessons/20_reasoning/extend.py
"""

from dataclasses import replace

import torch
from torch import Tensor

from nanorl import Hyperparameters, Rollouts
from nanorl.losses.grpo import DR_GRPO

PRICE = 0.05  # of a token, in a group whose completions are all right


def cheaper_when_hard(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    """Dr. GRPO's advantages, for the reward R - PRICE * p * T.

    R is the completion's score, 1 or 0. T is its number of tokens, and p is the mean score of its group.
    batch.score is [rows], and batch.acted is [rows, time]. batch.by_group turns [rows] into [prompts, group], and
    batch.per_token takes that shape.
    Returns [rows, time].
    """
    raise NotImplementedError


ALGORITHM = replace(DR_GRPO, advantages=cheaper_when_hard)
