"""The policy gradient, and what a baseline does to its mean and its variance. world.py has the notation."""

from dataclasses import replace

import torch

from nanorl import Hyperparameters
from nanorl.losses.reinforce import REINFORCE, REMAX, RLOO, reward_to_go
from nanorl.sampler import generate
from tests.identities.world import (
    COMPLETIONS,
    STOP,
    World,
    assert_equal,
    from_here_on,
    paid_per_token,
    token_rewards,
    transformer,
)


def variance_with_baseline(world, b):
    """Var = E|estimate|^2 - |mean|^2, for the estimate (R - b) g."""
    return world.chance @ ((world.reward - b) ** 2 * world.scores.square().sum(-1)) - world.true_gradient().norm() ** 2


def variance_with_advantages(world, advantage, gradient):
    """The same, for the estimate sum_t A_t g_t."""
    return world.chance @ (advantage[..., None] * world.token_scores).sum(1).square().sum(-1) - gradient.norm() ** 2


def test_the_score_has_mean_zero():
    """E[g] = sum pi grad log pi = sum grad pi = grad 1 = 0. The same holds for g_t, in every state."""
    world = World()
    assert_equal(world.chance @ world.scores, 0)
    for one_parameter in world.token_scores.unbind(-1):
        assert_equal(world.given_state(one_parameter), 0)


def test_reinforce_is_unbiased():
    """grad J = sum R grad pi = sum pi R grad log pi = E[R g]."""
    world = World()
    mean, variance = world.mean_and_variance(REINFORCE, baseline="none")
    assert_equal(mean, world.true_gradient())
    assert_equal(variance, variance_with_baseline(world, 0))


def test_the_environments_own_moves_drop_out():
    """Let the second token come from an environment, as a tool's output does. Its chance P is a factor of the
    trajectory's, but grad log P = 0. So the scores of the policy's own tokens give grad J, with P unknown.
    """
    world, environment = World(), World(transformer(seed=2))
    reply = torch.arange(4) == 2
    probability = torch.where(reply, environment.logp.detach(), world.logp).sum(-1).exp()
    estimates = [
        world.loss_and_estimate(REINFORCE, row, Hyperparameters(), acted=world.rows.acted & ~reply)[1]
        for row in torch.arange(15)[:, None]
    ]
    assert_equal(probability.sum(), 1)
    assert_equal(probability.detach() @ torch.stack(estimates), world.grad(probability @ world.reward))


def test_reward_to_go_is_unbiased_and_drops_only_noise():
    """A reward paid before token t is fixed by the state, so E[r_earlier g_t] = E[r_earlier E[g_t | state]] = 0.

    So g_t may be multiplied by G_t, the reward from t on, in place of the whole reward.
    """
    world = World()
    reward = token_rewards(world.rows)
    gradient = world.true_gradient(reward.sum(-1))
    whole_reward = replace(REINFORCE, advantages=lambda batch, hp: batch.per_token(batch.total_reward()))

    mean, variance = world.mean_and_variance(paid_per_token(REINFORCE), baseline="none")
    whole_mean, whole_variance = world.mean_and_variance(paid_per_token(whole_reward))
    assert_equal(mean, gradient)
    assert_equal(whole_mean, gradient)
    assert_equal(variance, variance_with_advantages(world, from_here_on(reward), gradient))
    assert_equal(whole_variance, variance_with_advantages(world, reward.sum(-1, keepdim=True), gradient))
    assert variance < whole_variance  # in this world, and usually; it is no theorem


def test_any_baseline_that_sees_only_the_state_is_unbiased():
    """E[b(state) g_t] = E[b(state) E[g_t | state]] = 0. A baseline that sees the action has no such excuse."""
    world = World()
    returns = world.reward[:, None] * world.rows.acted
    value = world.given_state(returns).detach()  # V(state) = E[R | state]
    minus_baseline = replace(
        REINFORCE, advantages=lambda batch, hp: reward_to_go(batch.reward, batch.mask) - batch.old_value
    )

    for baseline in (value, 5 * value.sin()):
        mean, variance = world.mean_and_variance(minus_baseline, fields={"old_value": baseline})
        assert_equal(mean, world.true_gradient())
        assert_equal(variance, variance_with_advantages(world, returns - baseline, mean))
    assert variance_with_advantages(world, returns - value, mean) < variance_with_baseline(world, 0)

    peeking = world.mean(minus_baseline, fields={"old_value": value.roll(-1, dims=1)})
    assert (peeking - world.true_gradient()).norm() > 0.01


def test_rloo_is_unbiased():
    """The other answers are independent of this one, so their mean is a baseline like any constant.

    The estimate is the sample covariance of R and g. Its variance is what a group of n would have with the
    baseline J, plus a price for not knowing J:  Var_J / n + (Var[R] E|g|^2 + |grad J|^2) / (n (n - 1)).
    """
    world, n = World(), 3
    mean, variance = world.mean_and_variance(RLOO, group=n)
    assert_equal(mean, world.true_gradient())

    j = world.chance @ world.reward
    price = (world.chance @ (world.reward - j) ** 2) * (world.chance @ world.scores.square().sum(-1)) + mean.norm() ** 2
    assert_equal(variance, variance_with_baseline(world, j) / n + price / (n * (n - 1)))


def test_remax_is_unbiased():
    """The greedy answer is not sampled, so its reward is a constant baseline."""
    world = World()
    (greedy,) = generate(world.model, [[1]], [0], max_new_tokens=3, stop_ids=[STOP], temperature=0)
    b = world.reward[COMPLETIONS.index(greedy.completion)]
    mean, variance = world.mean_and_variance(REMAX, fields={"greedy_score": b.expand(15)})
    assert_equal(mean, world.true_gradient())
    assert_equal(variance, variance_with_baseline(world, b))


def test_the_batch_mean_baseline_shrinks_the_gradient():
    """The mean of n rows holds R / n of the row itself, which is no baseline: it leaves (1 - 1/n) grad J."""
    world = World()
    assert_equal(world.mean(REINFORCE, group=3, baseline="batch-mean"), 2 / 3 * world.true_gradient())


def test_the_best_constant_baseline_is_not_the_mean_reward():
    """Var(b) = E[(R - b)^2 |g|^2] - |grad J|^2 is a parabola, lowest at b* = E[R |g|^2] / E[|g|^2].

    So Var(b) = Var(b*) + (b - b*)^2 E[|g|^2]. Completions with a large score count for more than in J.
    """
    world = World()
    size = world.scores.square().sum(-1)
    best, j = world.chance @ (world.reward * size) / (world.chance @ size), world.chance @ world.reward

    def variance(b):
        return world.mean_and_variance(REMAX, fields={"greedy_score": b.expand(15)})[1]

    for b in (j, best - 0.5, torch.zeros_like(j)):
        assert_equal(variance(b), variance(best) + (b - best) ** 2 * (world.chance @ size))
    assert abs(best - j) > 0.01
