"""Supervised fine-tuning: REINFORCE on someone else's answers, with every advantage equal to 1.

The loss, -log pi(token) averaged over the answers' tokens, is the usual cross-entropy.
"""

from torch import Tensor

from nanorl.hyperparameters import Hyperparameters
from nanorl.losses import Algorithm
from nanorl.losses.ppo import token_mean
from nanorl.losses.reinforce import score_function_loss
from nanorl.rollouts import Rollouts


def unit_advantages(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    return batch.mask.to(batch.reward.dtype)


SFT = Algorithm(
    advantages=unit_advantages,
    weights=token_mean,
    token_loss=score_function_loss,
    source="demonstrations",
    # Nothing was sampled, so there is no sampler to correct for, and no reward for a KL term to go in.
    defaults={"importance_cap": 0.0, "kl_in": "loss", "kl_estimator": "k2", "lr": 2e-5, "prompts_per_step": 16},
)
