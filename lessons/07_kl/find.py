"""Lesson 07, find. This has one bug, outside `main`. Fix it, and keep the functions' names and arguments.

python lessons/07_kl/find.py
python -m lessons check 07 find
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

import torch
from torch import Tensor

from lessons import lab
from lessons.worlds import Words
from nanorl.learner import Learner
from nanorl.logprobs import token_logprobs
from nanorl.model import Transformer

BETA = 1.0


def set_up(start: Transformer) -> tuple[Learner, Transformer]:
    """The policy that learns, and the reference that it is tied to."""
    policy = lab.learner(start, lr=5e-4)
    reference = policy.model.eval()
    return policy, reference


def penalised(score: Tensor, logp: Tensor, ref_logp: Tensor) -> Tensor:  # [rows], [rows, time] twice -> [rows]
    """The reward less beta times k1. As a reward, it carries no gradient."""
    return score - BETA * (logp - ref_logp).detach().sum(-1)


def main(options: lab.Options) -> None:
    world = Words(options.seed)
    policy, reference = set_up(world.start)
    for step in range(1, options.count(100) + 1):
        batch = world.write(policy.model, f"{options.seed}/{step}", 128)
        logp, _ = token_logprobs(policy.model, batch)
        with torch.no_grad():
            ref_logp, _ = token_logprobs(reference, batch)
        reward = penalised(batch.score, logp, ref_logp)
        loss = -((reward - reward.mean()) * logp.sum(-1)).mean()
        loss.backward()
        policy.step(loss)
        if step == 1 or step % 20 == 0:
            kl = (logp - ref_logp).sum(-1).mean().item()
            print(f"step {step}: KL {kl:.2f}, share of ones {batch.score.mean() / world.length:.2f}")


if __name__ == "__main__":
    main(lab.options())
