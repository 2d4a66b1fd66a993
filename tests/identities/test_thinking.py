"""Lesson 20's derivations: when RL teaches thinking, and when voting helps."""

import itertools

import pytest
import torch

from lessons import grading
from nanorl import Episode, Hyperparameters, Rollouts, with_advantages
from nanorl.support.user_code import import_file
from nanorl.tasks.evaluation import majority_at_k
from tests.support import CPU

LESSON = grading.COURSE / "20_reasoning"


@pytest.mark.parametrize(("q", "price"), [(0.2, 0.0), (0.2, 0.07), (0.7, 0.3), (1e-9, 0.0)])
def test_thinking_grows_by_its_gain_minus_its_cost(q, price):
    """The mean of the experiment's own estimate of dJ/dz, over every group of two, is (n - 1) / n of the formula."""
    algorithm = import_file(LESSON / "run.py").with_length_penalty(price)
    p, length = (0.25, 0.9), (3, 11)  # answering at once, and thinking
    mean = 0.0
    for group in itertools.product(itertools.product([0, 1], repeat=2), repeat=2):  # of (thinks, right)
        episodes = [Episode([0], 0, [0] * length[thinks], finished=True, reward=right) for thinks, right in group]
        batch = with_advantages(algorithm, Rollouts.of(episodes, CPU, torch.float64), Hyperparameters())
        thinks, right = torch.tensor(group, dtype=torch.float64).T
        p_right = p[0] + (p[1] - p[0]) * thinks
        chance = (q**thinks * (1 - q) ** (1 - thinks) * p_right**right * (1 - p_right) ** (1 - right)).prod()
        mean += chance * (batch.advantage[:, 1] * (thinks - q)).mean()  # d log pi / dz is thinks - q
    expected = q * (1 - q) * (p[1] - p[0] - price * (length[1] - length[0]))
    assert float(mean) == pytest.approx(expected / 2, rel=1e-6, abs=0)


def test_a_large_vote_gives_the_likeliest_answer_right_or_wrong():
    scattered = [majority_at_k(200, 60, [20] * 7, k) for k in (1, 16, 128)]
    regular = [majority_at_k(200, 60, [80, 20, 20, 20], k) for k in (1, 16, 190)]
    assert scattered[0] == regular[0] == pytest.approx(0.3)
    assert 0.3 < scattered[1] < scattered[2] and scattered[2] > 0.999
    assert regular[2] < 0.001
