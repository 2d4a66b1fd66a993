"""Lesson 20, find. This has one bug, outside `main`. Fix it, and keep the functions' names and arguments.

python lessons/20_reasoning/find.py
python -m lessons check 20 find
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

import torch
from torch import Tensor

from lessons import lab
from lessons.worlds import Words
from nanorl import Rollouts, Transformer
from nanorl.losses.grpo import DR_GRPO

THINK, EOS = 0, 1  # the only two tokens


def rewards(completions: Tensor, right: Tensor, price: float) -> Tensor:
    """1 for a right answer, minus `price` for each THINK token that the policy wrote.

    completions: [rows, time], padded as in every batch. A row that was cut off has no EOS token.
    right:       [rows], 1.0 or 0.0.
    """
    thoughts = (completions == THINK).sum(-1)
    return right - price * thoughts


def main(options: lab.Options) -> None:
    """An answer is right if it comes after at least 2 THINK tokens. Each of them costs 0.1, so 2 is the best number."""

    def score(batch: Rollouts) -> Tensor:
        right = batch.finished & (batch.acted.sum(-1) > 2)
        return rewards(batch.tokens[:, 1:], right.float(), 0.1)

    def measure(policy: Transformer) -> dict[str, float]:
        batch = world.write(policy, "fresh", 256)
        return {"thoughts": float((batch.acted.sum(-1) - batch.finished.int()).float().mean())}

    world = Words(options.seed, words=2, length=16, reward=score, stop=[EOS])
    for row in lab.train(world, DR_GRPO, steps=options.count(60), lr=3e-4, seed=options.seed, measure=measure):
        if "thoughts" in row:
            print(f"step {row['step']}: the mean number of THINK tokens is {row['thoughts']:.1f}")


if __name__ == "__main__":
    main(lab.options())
