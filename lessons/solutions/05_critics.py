"""Solutions to lesson 05. Each function takes the place of the one with its name."""

import torch
from torch import Tensor


def advantages(reward: Tensor, value: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    result = torch.zeros_like(reward)
    next_value = later = torch.zeros_like(reward[:, 0])
    for t in reversed(range(reward.shape[1])):
        delta = reward[:, t] + gamma * next_value - value[:, t]
        later = (delta + gamma * lam * later) * mask[:, t]
        result[:, t], next_value = later, value[:, t] * mask[:, t]
    return result


def td_errors(reward: Tensor, value: Tensor) -> Tensor:
    """The bug: `roll` wraps round, so the last word led back to the prompt, and the rewards never ended."""
    return reward + torch.cat([value[:, 1:], torch.zeros_like(value[:, :1])], dim=1) - value


def k_step(reward: Tensor, value: Tensor, mask: Tensor, gamma: float, k: int) -> Tensor:
    target = value
    for _ in range(k):  # each round puts one more real reward in front of the critic's guess
        target = reward + gamma * torch.nn.functional.pad(target[:, 1:], (0, 1))
    return (target - value) * mask
