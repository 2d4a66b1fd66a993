"""Supervised fine-tuning: REINFORCE on someone else's answers, with every advantage equal to 1.

The loss, -log pi(token) averaged over the answers' tokens, is the usual cross-entropy.
"""

from nanorl.losses import Algorithm
from nanorl.losses.ppo import token_mean
from nanorl.losses.reinforce import score_function_loss

SFT = Algorithm(
    advantages=lambda batch, hp: batch.mask.to(batch.reward.dtype),
    weights=token_mean,
    token_loss=score_function_loss,
    # Nothing was sampled, so there is no sampler to correct for, and no reward for a KL term to go in.
    defaults={"importance_cap": 0.0, "kl_in": "loss", "kl_estimator": "k2", "lr": 2e-5, "prompts_per_step": 16},
)
