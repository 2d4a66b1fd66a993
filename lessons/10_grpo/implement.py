"""Lesson 10, implement. Check it with: python -m lessons check 10 implement"""

import torch
from torch import Tensor


def loss_weights(mask: Tensor, kind: str, limit: int) -> Tensor:
    """Each token's share of the loss, so that the objective is sum(weights * token_loss).

    mask:  [rows, time], True on the tokens to learn from. A row with none does not count as a row.
    kind:  "sequence" (GRPO), "token" (PPO) or "constant" (Dr. GRPO), as in the lesson's table.
    limit: the longest completion allowed.
    Returns floats [rows, time], with 0 where mask is False.
    """
    raise NotImplementedError
