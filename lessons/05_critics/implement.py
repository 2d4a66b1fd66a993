"""Lesson 05, implement. Check it with: python -m lessons check 05 implement"""

import torch
from torch import Tensor


def advantages(reward: Tensor, value: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE, in one backward walk along the row.

    reward, value: [rows, time]. value[:, t] is V(s_t), from before token t. Both hold junk where mask is False.
    mask:          [rows, time], True on one unbroken run of tokens: the completion.
    Returns [rows, time], with 0 where mask is False.
    """
    raise NotImplementedError
