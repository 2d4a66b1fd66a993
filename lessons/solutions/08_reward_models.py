"""Solutions to lesson 08. Each function takes the place of the one with its name."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lessons import lab
from nanorl.model import Transformer


def votes_loss(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
    return -share * F.logsigmoid(first - second) - (1 - share) * F.logsigmoid(second - first)


def scores(model: Transformer, texts: list[list[int]]) -> Tensor:
    """The bug: the pad id is also a word, so counting the other ids found a place before the end."""
    time = max(map(len, texts))
    tokens = torch.tensor([text + [0] * (time - len(text)) for text in texts])
    last = torch.tensor([len(text) - 1 for text in texts])
    return lab.logits(model, tokens)[torch.arange(len(texts)), last, 0]


def dpo_loss(logp: Tensor, ref_logp: Tensor, beta: float) -> Tensor:
    score = beta * (logp - ref_logp).sum(-1)
    return -F.logsigmoid(score[0::2] - score[1::2])
