"""Lesson 03, implement. Check it with: python -m lessons check 03 implement"""

import torch
from torch import Tensor


def reinforce_loss(logp: Tensor, acted: Tensor, reward: Tensor) -> Tensor:
    """A scalar whose gradient is minus REINFORCE's estimate of grad J, from this batch.

    logp:   [rows, time], each token's log-prob, with gradients. It holds junk where the policy did not act.
    acted:  [rows, time], True on the completion's tokens.
    reward: [rows].
    """
    raise NotImplementedError
