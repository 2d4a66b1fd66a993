"""Solutions to lesson 06. Each function takes the place of the one with its name."""

import torch
from torch import Tensor

from nanorl import Hyperparameters, Rollouts


def clip_gradient(rho: Tensor, advantage: Tensor, low: float, high: float) -> Tensor:
    clipped = torch.where(advantage > 0, rho > 1 + high, rho < 1 - low)
    return torch.where(clipped, 0.0, -advantage * rho)


def log_probs(logits: Tensor, words: Tensor, temperature: float) -> Tensor:
    """The bug: the temperature divided the log-probs, which then no longer added up to 1. It belongs inside."""
    return (logits / temperature).log_softmax(-1).gather(-1, words[..., None])[..., 0]


def cispo_loss(logp: Tensor, batch: Rollouts, hp: Hyperparameters) -> Tensor:
    weight = (logp - batch.old_logp).exp().clamp(1 - hp.clip_low, 1 + hp.clip_high)
    return -weight.detach() * batch.advantage * logp
