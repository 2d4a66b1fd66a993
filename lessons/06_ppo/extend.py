"""Lesson 06, extend. Check it with: python -m lessons check 06 extend

Then train with it: python train.py --algo lessons/06_ppo/extend.py
"""

from dataclasses import replace

import torch
from torch import Tensor

from nanorl import Hyperparameters, Rollouts
from nanorl.losses.reinforce import RLOO


def cispo_loss(logp: Tensor, batch: Rollouts, hp: Hyperparameters) -> Tensor:
    """CISPO: -w A log pi, where w is the ratio, limited to [1 - hp.clip_low, 1 + hp.clip_high], as a constant.

    logp, batch.old_logp and batch.advantage are [rows, time], and so is the result.
    """
    raise NotImplementedError


ALGORITHM = replace(
    RLOO, token_loss=cispo_loss, defaults={"epochs": 1, "mini_batches": 4, "clip_low": 1.0, "clip_high": 0.3}
)
