"""Lesson 02, extend. Check it with: python -m lessons check 02 extend"""

import torch
from torch import Tensor


def min_p(logits: Tensor, share: float) -> Tensor:
    """The distribution that min-p sampling draws from.

    A token stays if its probability is at least `share` times that of the likeliest token in its row. The others
    get 0, and those that stay keep their proportions.

    logits: [rows, vocab].
    Returns probabilities [rows, vocab].
    """
    raise NotImplementedError
