"""A reward model from comparisons (Bradley and Terry 1952; Christiano et al. 2017).

People rank two answers more reliably than they score one. So we give each answer a score r, assume that

    P(a is preferred to b) = exp(r_a) / (exp(r_a) + exp(r_b)) = sigmoid(r_a - r_b)

and fit r by maximum likelihood. Only differences are learned: the scores of one prompt can all shift together.
"""

import torch.nn.functional as F
from torch import Tensor

from nanorl.hyperparameters import Hyperparameters
from nanorl.losses import Algorithm
from nanorl.losses.grpo import sequence_mean
from nanorl.losses.sft import unit_advantages
from nanorl.rollouts import Rollouts


def margins(scores: Tensor) -> Tensor:  # [rows] -> [pairs]: a chosen row is followed by its rejected one
    return scores[0::2] - scores[1::2]


def pair_loss(scores: Tensor) -> Tensor:  # [rows] -> [pairs]
    """-log sigmoid(r_chosen - r_rejected). A pair that is already ranked well pulls very little."""
    return -F.logsigmoid(margins(scores))


def reward_model_loss(token_scores: Tensor, batch: Rollouts, hp: Hyperparameters) -> Tensor:
    """Every token of a pair carries the pair's loss. With `sequence_mean`, the objective is the mean over pairs."""
    scores = token_scores.sum(-1)  # [rows]: a row's score sits on its last token
    return batch.per_token(pair_loss(scores).repeat_interleave(2))


REWARD_MODEL = Algorithm(
    advantages=unit_advantages,  # the loss does not use them
    weights=sequence_mean,
    token_loss=reward_model_loss,
    source="pairs",
    scalar_head=True,
    defaults={"lr": 5e-5, "prompts_per_step": 16, "lr_decay": "linear", "warmup_steps": 5},
)
