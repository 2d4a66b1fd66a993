"""Ratios, clipping and GAE. world.py has the notation; rho = pi / pi_old."""

from dataclasses import replace

import pytest
import torch

from nanorl import Hyperparameters
from nanorl.logprobs import token_values
from nanorl.losses import ppo
from nanorl.losses.reinforce import REINFORCE, sequence_sum
from nanorl.model import Transformer
from tests.identities.world import (
    ARCH,
    World,
    assert_equal,
    from_here_on,
    noise,
    paid_per_token,
    token_rewards,
    transformer,
)

PLAIN_PPO = paid_per_token(replace(ppo.PPO, weights=sequence_sum))  # with constant loss weights
UNCLIPPED = Hyperparameters(clip_low=1.0, clip_high=1e9)


def exact_values(world, gamma=1.0):
    """V(state) = E[G_t | state]."""
    discount = gamma ** torch.arange(4.0, dtype=torch.float64)
    return world.given_state(from_here_on(token_rewards(world.rows) * discount) / discount).detach()


def test_importance_sampling_is_exact_for_sequence_ratios():
    """E_old[(pi / pi_old) R] = sum pi R = J, however far the policy has moved. So the gradients agree too."""
    old, new = World(), World(transformer(seed=1, nudge=0.3))
    surrogate = old.chance @ (ppo.ratio(new.logp.sum(-1), old.rows.old_logp.sum(-1)) * old.reward)
    assert_equal(surrogate, new.chance @ new.reward)
    assert_equal(new.grad(surrogate), new.true_gradient())


def test_importance_sampling_is_only_first_order_for_token_ratios():
    """With the old policy's advantages, J - J_old = E_old[sum_t rho_1 ... rho_t A_t] (Kakade and Langford 2002).

    PPO keeps only rho_t: it corrects for the action, but not for having reached the state. Each factor that it
    drops is 1 + O(step), and multiplies an expected advantage that is O(step), so the error is O(step^2).
    """
    old = World()
    reward = token_rewards(old.rows)
    batch = replace(old.rows, advantage=ppo.gae(reward, exact_values(old), old.rows.acted, 1.0, 0.0))

    def error(step):
        new = World(transformer(seed=1, nudge=step))
        gain = (new.chance - old.chance) @ reward.sum(-1)
        assert_equal(old.chance @ (ppo.ratio(new.logp, batch.old_logp).cumprod(1) * batch.advantage).sum(-1), gain)
        return float(gain + old.chance @ ppo.clipped_loss(new.logp.detach(), batch, UNCLIPPED).sum(-1))

    assert abs(error(0.3)) > 1e-3
    assert error(1e-4) / error(1e-5) == pytest.approx(100, rel=0.01)


def test_ppo_at_ratio_one_is_reinforce():
    """grad rho = rho grad log pi, and nothing is clipped at rho = 1. That holds row by row, not just on average."""
    world, hp = World(), Hyperparameters()
    with_ratios = replace(REINFORCE, token_loss=ppo.clipped_loss)
    for row in torch.arange(15)[:, None]:
        assert_equal(world.loss_and_estimate(with_ratios, row, hp)[1], world.loss_and_estimate(REINFORCE, row, hp)[1])


@pytest.mark.parametrize("dual_clip", [0.0, 3.0])
def test_clipping_zeroes_the_gradient_only_where_the_token_has_moved_far_enough_the_right_way(dual_clip):
    """The max picks the clipped term, a constant, if A > 0 and rho > 1 + high, or A < 0 and rho < 1 - low.

    A token that moved the wrong way keeps its whole gradient, -A rho, until the dual clip c stops A < 0 at rho > c.
    """
    old, new = World(), World(transformer(seed=2))
    hp = Hyperparameters(clip_low=0.2, clip_high=0.28, dual_clip=dual_clip)
    edges = torch.tensor([0.79, 0.81, 1.21, 1.27, 1.29, 2.9, 3.1], dtype=torch.float64)
    rho = torch.cat([ppo.ratio(new.logp, old.logp)[old.rows.acted].detach(), edges])
    for a in (2.0, -2.0):
        logp = rho.log().requires_grad_()
        ppo.clip(ppo.ratio(logp, torch.zeros_like(logp)), torch.full_like(rho, a), hp).sum().backward()
        stopped = rho > 1.28 if a > 0 else (rho < 0.8) | (rho > (dual_clip or torch.inf))
        assert_equal(logp.grad, torch.where(stopped, 0, -a * rho))


def test_gae_at_lambda_one_is_the_return_minus_the_value():
    """The deltas telescope: sum_k (r_k + V_{k+1} - V_k) = G_t - V_t, whatever the critic says."""
    rows = World().rows
    reward, value = token_rewards(rows), noise(3, 15, 4)
    assert_equal(ppo.gae(reward, value, rows.acted, 1.0, 1.0), (from_here_on(reward) - value) * rows.acted)
    batch = replace(rows, reward=reward, old_value=value)
    hp = Hyperparameters(gae_lambda=1.0, whiten_advantages=True)  # which must not reach the critic's targets
    assert_equal(ppo.value_targets(batch, hp), from_here_on(reward) * rows.acted)


def test_gae_at_lambda_zero_is_one_step_of_td():
    """Only delta_t = r_t + gamma V_{t+1} - V_t is left, where V is 0 after the last token."""
    rows = World().rows
    reward, value = token_rewards(rows), noise(3, 15, 4)
    delta = reward + 0.9 * (value * rows.acted).roll(-1, dims=1) - value
    assert_equal(ppo.gae(reward, value, rows.acted, 0.9, 0.0), delta * rows.acted)


@pytest.mark.parametrize("lam", [0.0, 0.5, 0.95, 1.0])
def test_gae_is_unbiased_for_any_lambda_with_the_exact_value_function(lam):
    """With the exact V, every later delta has mean 0 given its state, and delta_t alone is the true advantage."""
    world = World()
    mean = world.mean(PLAIN_PPO, fields={"old_value": exact_values(world)}, gae_lambda=lam)
    assert_equal(mean, world.true_gradient(token_rewards(world.rows).sum(-1)))


def test_a_wrong_critic_biases_gae_unless_lambda_is_one():
    """At lambda = 1 the critic is only a baseline. Below that, V_{t+1} comes in, and it depends on the action."""
    world, critic = World(), Transformer(replace(ARCH, scalar_head=True)).double()
    for i, parameter in enumerate(critic.parameters()):
        parameter.data = noise(i, *parameter.shape)
    fields = {"old_value": token_values(critic, world.rows).detach()}
    gradient = world.true_gradient(token_rewards(world.rows).sum(-1))
    assert_equal(world.mean(PLAIN_PPO, fields=fields, gae_lambda=1.0), gradient)
    assert (world.mean(PLAIN_PPO, fields=fields, gae_lambda=0.5) - gradient).norm() > 0.01


def test_the_sampler_correction_undoes_a_gap_at_one_token_up_to_its_cap():
    """If the sampler mu differs from pi at the last token only, E_mu[(pi / mu) R g_3] = E_pi[R g_3].

    The cap gives up some of that to bound the variance: the weight is min(pi / mu, cap).
    """
    world, other = World(), World(transformer(seed=2))
    last = torch.arange(4) == 3
    batch = replace(world.rows, sampler_logp=torch.where(last, other.logp, world.logp).detach())
    mu = batch.sampler_logp.sum(-1).exp()
    weight = ppo.sampler_correction(batch, Hyperparameters(importance_cap=1e9))[:, 3]
    assert_equal(mu * weight, world.chance)
    assert weight.max() > 1.2
    assert_equal(ppo.sampler_correction(batch, Hyperparameters(importance_cap=1.2))[:, 3], weight.clamp(max=1.2))
