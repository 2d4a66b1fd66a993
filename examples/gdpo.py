"""GDPO (Liu et al. 2026): normalise each reward within its group, and only then add the rewards up.

GRPO adds first. A reward with a wide spread then drowns the others, and different mixes of rewards get one advantage.

    A_k = (r_k - the group's mean of r_k) / the group's std of r_k
    A   = sum_k w_k A_k, normalised again over the whole batch, so that more rewards do not make a larger step

python train.py --algo examples/gdpo.py --reward answer --reward length@0.1
"""

from dataclasses import replace

import torch
from torch import Tensor

from nanorl import Hyperparameters, Rollouts
from nanorl.losses.grpo import GRPO, group_advantages


def gdpo_advantages(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    total = torch.zeros_like(batch.score)  # [rows]
    for name, reward in batch.rewards.items():
        advantage = group_advantages(batch.by_group(reward)).flatten()  # 0 where this reward gave no value
        total += batch.reward_weights[name].nan_to_num() * advantage  # a task that lacks the reward has no weight
    total = total.masked_fill(batch.ignored, torch.nan)  # a row without any reward stays out of the statistics
    return batch.per_token(group_advantages(total[None]))  # the whole batch as one group


ALGORITHM = replace(GRPO, advantages=gdpo_advantages)
