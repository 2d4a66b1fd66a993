"""Lesson 10, find. This has one bug, outside `main`. Fix it, and keep the functions' names and arguments.

python lessons/10_grpo/find.py
python -m lessons check 10 find
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

import torch
from torch import Tensor

from lessons import lab
from lessons.worlds import Words
from nanorl.logprobs import token_logprobs


def advantages(reward: Tensor) -> Tensor:  # [prompts, group] -> the same
    """How many standard deviations each answer is above its group's mean."""
    return (reward - reward.mean(-1, keepdim=True)) / (reward.std(-1, keepdim=True) + 1e-8)


def grpo_loss(logp: Tensor, advantage: Tensor) -> Tensor:  # [rows, length], [rows] -> a scalar
    """For the first update on a batch, where the ratio is 1 and nothing is clipped."""
    return -(advantage[:, None] * (logp - logp.detach()).exp()).mean()


def main(options: lab.Options) -> None:
    """The problems are too hard. Every answer to a prompt is wrong, and pays that prompt's own penalty."""
    world = Words(options.seed, words=6)
    learner = lab.learner(world.start, lr=1e-3)
    for step in range(1, options.count(100) + 1):
        batch = world.write(learner.model, f"{options.seed}/{step}", size=12, groups=4)
        reward = -torch.rand(4, 1).repeat(1, 12)
        loss = grpo_loss(token_logprobs(learner.model, batch)[0][:, 1:], advantages(reward).flatten())
        loss.backward()
        norm = learner.step(loss)
        if step == 1 or step % 20 == 0:
            kl = abs(world.measure(learner.model)["kl"])
            print(f"step {step}: gradient norm {norm:.1e}, KL from the start {kl:.3f}")


if __name__ == "__main__":
    main(lab.options())
