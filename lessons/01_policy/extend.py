"""Lesson 01, extend. Check it with: python -m lessons check 01 extend"""

import torch
from torch import Tensor


def dft_loss(logp: Tensor) -> Tensor:
    """Dynamic fine-tuning: each token's SFT loss, times its probability, which counts as a constant.

    logp: [tokens], the log-probs of the tokens to imitate, with gradients.
    Returns [tokens].
    """
    raise NotImplementedError
