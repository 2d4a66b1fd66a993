"""Lesson 02, find. This has one bug, outside `main`. Fix it, and keep the functions' names and arguments.

python lessons/02_sampling/find.py
python -m lessons check 02 find
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

import torch
from torch import Tensor

from lessons import lab
from lessons.worlds import Words
from nanorl.model import Transformer


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """A token for each row of logits [rows, vocab], from uniform numbers in [0, 1)."""
    edges = logits.softmax(-1).cumsum(-1)
    return (uniform[..., None] >= edges[:, :-1]).sum(-1)


@torch.no_grad()
def write(model: Transformer, rows: int, length: int, seed: int) -> Tensor:  # -> [rows, 1 + length]
    """Independent texts, each after the prompt 0. The same seed gives the same texts."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.zeros(rows, 1, dtype=torch.long)
    for uniform in torch.rand(length, 1, generator=generator):
        tokens = torch.cat([tokens, draw(lab.logits(model, tokens)[:, -1], uniform)[:, None]], dim=1)
    return tokens


def main(options: lab.Options) -> None:
    """Write 32 texts, and imitate those that have more ones than the average."""
    learner = lab.learner(Words(options.seed).start, lr=1e-3)
    for step in range(1, options.count(50) + 1):
        tokens = write(learner.model, 32, 6, seed=1000 * options.seed + step)
        ones = (tokens[:, 1:] == 1).float().mean(-1)
        if len(best := tokens[ones > ones.mean() + 1e-3]):
            loss = torch.nn.functional.cross_entropy(lab.logits(learner.model, best[:, :-1]).mT, best[:, 1:])
            loss.backward()
            learner.step(loss)
        if step == 1 or step % 10 == 0:
            print(f"step {step}: share of ones {ones.mean():.2f}, updates so far {learner.steps}")


if __name__ == "__main__":
    main(lab.options())
