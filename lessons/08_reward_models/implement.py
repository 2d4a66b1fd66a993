"""Lesson 08, implement. Check it with: python -m lessons check 08 implement"""

import torch
from torch import Tensor


def votes_loss(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
    """The Bradley-Terry loss of pairs that many judges have voted on: the mean of -log P(vote) over a pair's votes.

    first, second: [pairs], the scores of the two answers. They may be hundreds apart.
    share:         [pairs], the share of the judges who preferred the first.
    Returns [pairs].
    """
    raise NotImplementedError
