"""Lesson 04, implement. Check it with: python -m lessons check 04 implement"""

import torch
from torch import Tensor


def returns(reward: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """The reward-to-go: G_t = r_t + gamma G_(the next action), which is 0 after the last one.

    reward: [rows, time]. It holds junk where mask is False.
    mask:   [rows, time], True at actions. There may be gaps between them, as for a tool's output. A gap is
            stepped over as if it were not there.
    Returns [rows, time], with 0 where mask is False.
    """
    raise NotImplementedError
