"""The checks of lesson 11. Reading them would spoil the exercises."""

import torch

from lessons.grading import Hint, Work, expect, slope
from nanorl import Hyperparameters
from nanorl.engine.chunked_logits import softmax_forward
from nanorl.losses import dapo


def implement_penalty(work: Work) -> None:
    """The penalty is 0 up to the buffer, and grows in a straight line to 1 at the limit."""
    score, length = torch.randint(2, (5, 4)).float(), 1 + torch.randperm(20).view(5, 4)
    penalty = dapo.overlong_penalty(length, Hyperparameters(max_new_tokens=20, overlong_buffer=0.25))
    mistakes = {
        "A short answer is being paid for its brevity. It should only be left alone.": score - (length - 15) / 5,
        "The penalty should grow gradually, and not jump.": score - penalty.ceil(),
        "A penalty is taken off.": score + penalty,
    }
    reward, _ = work.shape_and_filter(score, length, 20, 5)
    expect(reward, score - penalty, "Try the lesson's worked example.", mistakes)


def implement_filter(work: Work) -> None:
    """A group is kept if it has both a right and a wrong answer."""
    order = torch.randperm(4)
    score = torch.tensor([[0.0, 0], [1, 1], [0, 1], [0, 0]])[order]
    length, want = torch.tensor([[3, 19], [3, 3], [3, 3], [3, 3]])[order], order == 2
    mistakes = {
        "A group of wrong answers gets through on length alone.": want | (order == 0),
        "A group that is all right teaches nothing either.": score.amax(-1) > 0,
        "These are the groups to drop.": ~want,
    }
    expect(work.shape_and_filter(score, length, 20, 5)[1], want, "Which groups have any advantage?", mistakes)


def find_finite(work: Work) -> None:
    """The entropy and its gradient are finite and accurate for any bf16 logits."""
    logits = 2 * torch.randn(1, 3, 8)
    logits[0, 1, 0] = -200
    for forbidden in (False, True):
        logits[0, 2, 0] = -torch.inf if forbidden else 0
        given = logits.bfloat16().requires_grad_()
        got = work.entropy(given)
        if not got.isfinite().all():
            raise Hint(
                "It still fails where a logit is minus infinity."
                if forbidden
                else "At the first bad step, print the smallest probability, and what the formula makes of it."
            )
        if not slope(got, given).isfinite().all():
            raise Hint(
                "The value is finite, but its gradient is NaN. Hiding a NaN afterwards does not hide it from backward."
            )
        want = softmax_forward(given.detach()[0], torch.zeros(3, dtype=torch.long), 1.0)[1]
        expect(got[0], want, "It is finite, but not accurate. bf16 has under three digits: do not compute in it.")
        logp = given.detach().float().log_softmax(-1).clamp(min=-1e4)
        pull = -logp.exp() * (logp + want[:, None])
        expect(slope(got, given), pull, "The value is right, but part of its gradient is cut off.", tolerance=2e-2)


def extend_lengths(work: Work) -> None:
    """Short right answers gain, long answers lose, and a short wrong one gains nothing."""
    shortest, step = torch.randint(1, 9, (2,)).tolist()
    length = shortest + step * torch.tensor([[0, 1, 4], [5, 6, 9], [2, 2, 2]])
    score = torch.tensor([[1.0, 0, 1], [0, 1, 0], [1, 0, 1]])
    want = torch.tensor([[0.5, 0, -0.5], [0, 0.25, -0.5], [0, 0, 0]])
    got = work.length_bonus(score, length)
    mistakes = {
        "A short wrong answer is paid here, which teaches guessing.": torch.tensor([[0.5, 0.25, -0.5]] * 2),
        "A long wrong answer should still lose.": (want * score)[:2],
    }
    expect(got[:2], want[:2], "Each group has its own shortest and longest.", mistakes)
    expect(got, want, "A group with one length gets 0 throughout.")
