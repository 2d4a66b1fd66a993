"""Lesson 11, implement. Check it with: python -m lessons check 11 implement"""

import torch
from torch import Tensor


def shape_and_filter(score: Tensor, length: Tensor, limit: int, buffer: int) -> tuple[Tensor, Tensor]:
    """DAPO's overlong penalty and its group filter.

    score:  [prompts, group], 1.0 for a right answer and 0.0 for a wrong one.
    length: [prompts, group], in tokens, and at most `limit`. The penalty grows over the last `buffer` of those.
    Returns the rewards [prompts, group], and which groups to keep [prompts].
    """
    raise NotImplementedError
