"""GRPO on the tokens where the policy was least sure: the 20% of the batch's tokens with the highest entropy.

Most tokens follow from those before them. The idea is that a few uncertain ones decide how an answer goes.

python train.py --algo examples/high_entropy_tokens.py --set top_share=0.2
"""

import math
from dataclasses import replace

from torch import Tensor

from nanorl import Hyperparameters, Rollouts, UserError
from nanorl.losses.grpo import GRPO


def high_entropy_advantages(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    """`advantages` sees the whole batch, so the threshold does not depend on mini-batches, memory or ranks."""
    advantage = GRPO.advantages(batch, hp)  # [rows, time]
    if not 0 < hp.set["top_share"] <= 1:
        raise UserError("--set top_share must be above 0, and at most 1.")
    if batch.step < hp.set["first_step"] or not batch.mask.any():
        return advantage
    entropies = batch.old_entropy[batch.mask]  # [tokens]
    count = math.ceil(hp.set["top_share"] * len(entropies))
    threshold = entropies.topk(count).values[-1]
    return advantage.where(batch.old_entropy >= threshold, 0.0)  # with no advantage, a token gets no gradient


def metrics(logp: Tensor, batch: Rollouts, hp: Hyperparameters) -> dict[str, Tensor]:
    trained = batch.advantage != 0  # this also leaves out the chosen tokens of tied groups
    return {"trained_share": trained.sum() / batch.mask.sum(), "trained_entropy": batch.old_entropy[trained].mean()}


ALGORITHM = replace(
    GRPO,
    advantages=high_entropy_advantages,
    metrics=metrics,
    needs_entropy=True,
    settings={"top_share": 0.2, "first_step": 1},  # before `first_step`, every token is trained on
)
