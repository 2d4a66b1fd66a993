"""What each of GRPO's normalisers does to the gradient. world.py has the notation; a group has n answers."""

import math
from dataclasses import replace

import pytest
import torch

from nanorl import Hyperparameters
from nanorl.losses import grpo, ppo
from nanorl.losses.reinforce import sequence_sum
from tests.identities.world import World, assert_equal, degrees_between, every_group, noise, transformer

CENTRED = replace(grpo.DR_GRPO, weights=sequence_sum)  # A = R - mean, and no other division
STANDARDISED = replace(
    CENTRED, advantages=lambda batch, hp: batch.per_token(grpo.group_advantages(batch.total_reward(), eps=0))
)


def test_the_group_mean_scales_the_gradient_by_n_minus_one_over_n():
    """R - mean = (n - 1) / n (R - the mean of the others), and the second factor is RLOO's, which is unbiased.

    Dr. GRPO divides that by the length limit, a constant, so it still points along grad J.
    """
    world = World()
    assert_equal(world.mean(CENTRED, group=2), 1 / 2 * world.true_gradient())
    assert_equal(world.mean(CENTRED, group=3), 2 / 3 * world.true_gradient())
    assert_equal(world.mean(grpo.DR_GRPO, group=3), 2 / 3 * world.true_gradient() / 3)


def std_factor(p, n):
    """For rewards of 0 or 1 with J = p: E[g | right] = grad p / p, and E[g | wrong] = -grad p / (1 - p).

    A group with k right has std_k^2 = k (n - k) / (n (n - 1)), and so gives k (n - k) / (n^2 std_k p (1 - p)) grad p.
    """
    ks = range(1, n)
    chances = [math.comb(n, k) * p**k * (1 - p) ** (n - k) for k in ks]
    sizes = [k * (n - k) / n**2 / math.sqrt(k * (n - k) / (n * (n - 1))) for k in ks]
    return sum(chance * size for chance, size in zip(chances, sizes, strict=True)) / (p * (1 - p))


def test_dividing_by_the_std_only_rescales_one_prompt_with_right_or_wrong_rewards():
    """By `std_factor`. For n = 3 the factor is 2 / sqrt(3), whatever p."""
    world = World(reward=noise(5, 15) > 0)
    assert_equal(std_factor(world.chance @ world.reward, 3), 2 / math.sqrt(3))
    assert_equal(world.mean(STANDARDISED, group=3), 2 / math.sqrt(3) * world.true_gradient())


def test_dividing_by_the_std_turns_the_gradient_of_two_prompts():
    """The division forgets the rewards' scale: a prompt that pays ten times as much counts no more."""
    model = transformer(seed=1)
    cheap, dear = World(model, 1, noise(5, 15) > 0), World(model, 2, 10 * (noise(6, 15) > 0))
    mean = cheap.mean(STANDARDISED, group=3) + dear.mean(STANDARDISED, group=3)
    assert_equal(mean, 2 / math.sqrt(3) * (cheap.true_gradient() + dear.true_gradient() / 10))
    assert degrees_between(mean, cheap.true_gradient() + dear.true_gradient()) > 10


def test_dividing_by_the_std_favours_prompts_that_are_nearly_always_wrong_or_right():
    """From n = 4 on, `std_factor` grows as p leaves 1/2, so equal rewards no longer mean equal weights."""
    model, groups, factors = transformer(seed=1), every_group(4), []
    for world in (World(model, 1, noise(5, 15) > 0), World(model, 2, torch.arange(15) == 14)):
        advantage = grpo.group_advantages(world.reward[groups], eps=0)
        mean = world.chance[groups].prod(-1) @ (advantage[..., None] * world.scores[groups]).mean(1)
        factors.append(std_factor(world.chance @ world.reward, 4))
        assert_equal(mean, factors[-1] * world.true_gradient())
    assert factors[1] > 1.02 * factors[0]


def test_dividing_by_the_length_turns_the_gradient():
    """The mean becomes (n - 1) / n E[(R - J) g / length]: each token of a long answer is praised or blamed less."""
    world = World()
    mean = world.mean(replace(CENTRED, weights=grpo.GRPO.weights), group=3)
    j = world.chance @ world.reward
    assert_equal(mean, 2 / 3 * (world.chance * (world.reward - j) / world.length) @ world.scores)
    assert degrees_between(mean, world.true_gradient()) > 5


def test_dividing_by_the_tokens_of_the_batch_turns_the_gradient_less():
    """The mean becomes (n - 1) E[(R_1 - R_2) g_1 / (the group's total length)].

    An answer's own length is now only a part of its divisor, so the bias fades as the batch grows.
    """
    world = World()
    angles = []
    for n in (2, 3):
        groups = every_group(n)
        first, second = groups[:, 0], groups[:, 1]
        size = (n - 1) * (world.reward[first] - world.reward[second]) / world.length[groups].sum(-1)
        mean = world.mean(replace(CENTRED, weights=ppo.token_mean), group=n)
        assert_equal(mean, (world.chance[groups].prod(-1) * size) @ world.scores[first])
        angles.append(degrees_between(mean, world.true_gradient()))
    by_length = world.mean(replace(CENTRED, weights=grpo.sequence_mean), group=3)
    assert degrees_between(by_length, world.true_gradient()) > angles[0] > angles[1] > 1


def test_the_on_policy_loss_is_zero_and_its_gradient_is_not():
    """At rho = 1 a sequence's mean loss is -A, and a group's advantages add up to 0. But grad rho is g_t, not 0."""
    world = World()
    for group in torch.combinations(torch.arange(15), 3):
        loss, estimate = world.loss_and_estimate(grpo.GRPO, group, Hyperparameters())
        assert_equal(loss, 0)
        assert estimate.norm() > 1e-3


@pytest.mark.parametrize(("n", "largest"), [(5, 1.78885), (16, 3.75)])
def test_the_largest_advantage_is_n_minus_one_over_root_n(n, largest):
    """Advantages add up to 0, and their squares to n - 1. If one is A, the rest need squares of A^2 / (n - 1) at least.

    So A^2 n / (n - 1) <= n - 1, with equality when the rest are equal: one winner, by any margin.
    """
    bound = (n - 1) / math.sqrt(n)
    assert bound == pytest.approx(largest, abs=1e-5)
    one_winner = torch.eye(n, dtype=torch.float64)[:3] * torch.tensor([[1.0], [0.01], [70.0]])
    assert_equal(grpo.group_advantages(one_winner, eps=0).amax(-1), bound)
    assert grpo.group_advantages(noise(0, 10_000, n) ** 5, eps=0).abs().max() <= bound + 1e-10
