"""Lesson 08, extend. Check it with: python -m lessons check 08 extend

Then train with it: python lessons/08_reward_models/extend.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

import torch
from torch import Tensor

from lessons import lab, preferences
from nanorl.logprobs import token_logprobs


def dpo_loss(logp: Tensor, ref_logp: Tensor, beta: float) -> Tensor:
    """DPO: the Bradley-Terry loss, where an answer's score is beta log(pi(answer) / ref(answer)).

    logp, ref_logp: [rows, time], with 0 outside the answers. Row 0 was chosen over row 1, row 2 over row 3, ...
    Returns [pairs].
    """
    raise NotImplementedError


def main(options: lab.Options) -> None:
    """The policy learns straight from the pairs: there is no reward model, and nothing is sampled to train on."""
    world, steps = preferences.world(options.seed), options.count(100)
    learner = lab.learner(world.start, lr=1e-3)
    for step, pairs in enumerate(preferences.compare(world, f"{options.seed}/train", 32 * steps).split(steps)):
        if step % 20 == 0:
            print(f"step {step}: true reward {world.measure(learner.model)['reward']:.2f}")
        with torch.no_grad():
            ref_logp, _ = token_logprobs(world.start, pairs)
        loss = dpo_loss(token_logprobs(learner.model, pairs)[0], ref_logp, beta=0.5).mean()
        loss.backward()
        learner.step(loss)


if __name__ == "__main__":
    main(lab.options())
