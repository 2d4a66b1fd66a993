"""Lesson 09, implement. Check it with: python -m lessons check 09 implement"""

import torch
from torch import Tensor


def best_of_n(p: Tensor, reward: Tensor, n: int) -> Tensor:
    """The exact chance that each answer is the one returned, when n are drawn from p and the best is kept.

    p:      [answers], probabilities that add up to 1.
    reward: [answers], all different, and in no particular order.
    Returns [answers], in the order of p.
    """
    raise NotImplementedError
