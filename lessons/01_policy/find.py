"""Lesson 01, find. This has one bug, outside `main`. Fix it, and keep the functions' names and arguments.

python lessons/01_policy/find.py
python -m lessons check 01 find
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

import torch
from torch import Tensor

from lessons import lab
from lessons.worlds import Puzzles


def pad(examples: list[tuple[list[int], list[int]]], stop: int) -> tuple[Tensor, Tensor]:
    """Rows of prompt, answer and padding, and a mask of the tokens to learn. Each answer ends with `stop`."""
    time = max(len(prompt + answer) for prompt, answer in examples)
    tokens = torch.tensor([(prompt + answer + [stop] * time)[:time] for prompt, answer in examples])
    in_prompt = torch.arange(time) < torch.tensor([len(prompt) for prompt, _ in examples])[:, None]
    return tokens, ~in_prompt & (tokens != stop)


def sft_loss(logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    """The mean of -log pi over the tokens to learn."""
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:], reduction="none")
    return losses[mask[:, 1:]].mean()


def main(options: lab.Options) -> None:
    world = Puzzles(options.seed, accuracy=0)
    learner = lab.learner(world.start, lr=3e-3)
    for step in range(1, options.count(100) + 1):
        questions = world.questions(f"{options.seed}/{step}", 32)
        tokens, mask = pad([(q.prompt, q.demonstration) for q in questions], world.tokenizer.stop_ids[0])
        loss = sft_loss(lab.logits(learner.model, tokens), tokens, mask)
        loss.backward()
        learner.step(loss)
        if step == 1 or step % 20 == 0:
            stopped = world.answer(learner.model, world.held_out, "held out").finished.float().mean()
            print(f"step {step}: loss {loss.item():.2f}, answers that stop {stopped:.2f}")


if __name__ == "__main__":
    main(lab.options())
