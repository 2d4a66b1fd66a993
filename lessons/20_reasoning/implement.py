"""Lesson 20, implement. Check it with: python -m lessons check 20 implement"""

import torch
from torch import Tensor


def vote_accuracy(answers: Tensor, gold: Tensor) -> Tensor:
    """For each problem, the probability that a majority vote is right.

    The most common answer wins. If several are equally common, each of them wins with the same probability.
    answers: [problems, k], digits from 0 to 9, or -1 for a completion that gave no answer. That one does not vote.
    gold:    [problems], the right digits.
    Returns floats [problems], with 0 where nobody voted.
    """
    raise NotImplementedError


def process_rewards(digits: Tensor, totals: Tensor) -> Tensor:
    """1 for each step that follows correctly from the total that the model wrote before it, and 0 for any other.

    A step adds the next digit to that total, and keeps the last digit. Before the first step, the total is 0.
    digits: [rows, steps], the problem, such as 7 4 2 5.
    totals: [rows, steps], what the model wrote, such as 7 1 3 8.
    Returns floats [rows, steps].
    """
    raise NotImplementedError
