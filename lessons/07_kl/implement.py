"""Lesson 07, implement. Check it with: python -m lessons check 07 implement"""

import torch
from torch import Tensor


def exact_kl(logits: Tensor, ref_logits: Tensor) -> Tensor:
    """KL(pi || ref) in each state, summed over the whole vocabulary and not estimated from one token.

    logits, ref_logits: [states, vocab], not normalised. They may be hundreds apart.
    Returns [states], with gradients to `logits`.
    """
    raise NotImplementedError
