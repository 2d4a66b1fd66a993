"""Lesson 02, implement. Check it with: python -m lessons check 02 implement"""

import torch
from torch import Tensor


def attend_next(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One head's attention for one new token.

    q, k, v:      [head_dim] each, the new token's query, key and value.
    keys, values: [time, head_dim] each, the cache of the tokens before it. time may be 0.
    Returns the output [head_dim], and the keys and values [time + 1, head_dim] for the next token, oldest first.
    """
    raise NotImplementedError
