"""A reward model from comparisons (Bradley and Terry 1952; Christiano et al. 2017).

People rank two answers more reliably than they score one. So we give each answer a score r, assume that

    P(a is preferred to b) = exp(r_a) / (exp(r_a) + exp(r_b)) = sigmoid(r_a - r_b)

and fit r by maximum likelihood. Only differences are learned: the scores of one prompt can all shift together.
"""

import torch.nn.functional as F
from torch import Tensor


def margins(scores: Tensor) -> Tensor:  # [rows] -> [pairs]: a chosen row is followed by its rejected one
    return scores[0::2] - scores[1::2]


def pair_loss(scores: Tensor) -> Tensor:  # [rows] -> [pairs]
    """-log sigmoid(r_chosen - r_rejected). A pair that is already ranked well pulls very little."""
    return -F.logsigmoid(margins(scores))
