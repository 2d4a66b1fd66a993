"""GRPO, but the second rank's loss is NaN from the third step on (for four prompts a step)."""

import os
from dataclasses import replace

from nanorl.losses.grpo import GRPO


def loss(logp, batch, hp):
    broken = os.environ.get("RANK") == "1" and batch.group.min() >= 8
    return GRPO.token_loss(logp, batch, hp) * (float("nan") if broken else 1)


ALGORITHM = replace(GRPO, token_loss=loss)
