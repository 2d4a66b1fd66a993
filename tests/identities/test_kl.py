"""Three estimators of KL(pi || ref): their values, and their gradients. With d = log pi - log ref for one token,

    k1 = d        k2 = d^2 / 2        k3 = exp(-d) + d - 1

world.py has the rest of the notation.
"""

import pytest
import torch

from nanorl.losses import kl
from nanorl.losses.reinforce import REINFORCE
from tests.identities.world import World, assert_equal, degrees_between, transformer

BETA = 0.3


@pytest.fixture
def worlds():
    return World(reward=torch.zeros(15)), World(transformer(seed=2))


def sequence_kl(pi, ref):
    return pi.probability @ (pi.probability.log() - ref.chance.log())


def pull(pi, ref, estimator, where="loss"):
    """The expected gradient of the KL term alone, as the library's loss has it."""
    settings = {"kl_coef": BETA, "kl_in": where, "kl_estimator": estimator, "baseline": "none"}
    return -pi.mean(REINFORCE, fields={"ref_logp": ref.logp.detach()}, **settings) / BETA


def test_k1_and_k3_are_unbiased_in_value_and_k2_is_not(worlds):
    """E[d] is the definition of the KL. k3 adds ref / pi - 1, whose mean is sum ref - 1 = 0.

    k2 agrees with them only to second order in d.
    """
    pi, ref = worlds
    value = {name: pi.chance @ k(pi.logp, ref.logp).sum(-1) for name, k in kl.ESTIMATORS.items()}
    assert_equal(value["k1"], sequence_kl(pi, ref))
    assert_equal(value["k3"], sequence_kl(pi, ref))
    assert abs(value["k2"] - sequence_kl(pi, ref)) > 1e-3
    assert kl.k1(pi.logp, ref.logp).min() < 0 <= kl.k3(pi.logp, ref.logp).min()


def test_k1_as_a_loss_has_an_expected_gradient_of_zero(worlds):
    """grad k1 = g_t, which has mean zero. The reference is not even in it."""
    assert_equal(pull(*worlds, "k1"), 0)


def test_k2_as_a_loss_follows_the_kl_from_pi_to_ref_in_each_state(worlds):
    """grad k2 = d g_t. And in one state, grad sum pi d = E[d g_t] + E[g_t] = E[d g_t]."""
    pi, ref = worlds
    per_state = pi.given_state(pi.logp - ref.logp.detach())
    assert_equal(pull(pi, ref, "k2"), pi.grad(pi.chance @ per_state.sum(-1)))  # `chance`: the visits are held fixed


def test_k3_as_a_loss_follows_the_kl_from_ref_to_pi_in_each_state(worlds):
    """grad k3 = (1 - ref / pi) g_t, whose mean is -sum ref g_t. That is grad sum ref (log ref - log pi)."""
    pi, ref = worlds
    per_state = ref.given_state(ref.logp - pi.logp)
    assert_equal(pull(pi, ref, "k3"), pi.grad(pi.chance @ per_state.sum(-1)))


def test_no_loss_follows_the_sequence_kl(worlds):
    """A token also decides which states come next. No loss on that token alone can know their KL.

    What k2 lacks is just that: the gradient through the visits, with each state's KL held fixed.
    """
    pi, ref = worlds
    true = pi.grad(sequence_kl(pi, ref))
    per_state = pi.given_state(pi.logp - ref.logp).detach()
    assert_equal(true - pull(pi, ref, "k2"), pi.grad(pi.probability @ per_state.sum(-1)))
    assert degrees_between(pull(pi, ref, "k2"), true) > 1
    assert degrees_between(pull(pi, ref, "k3"), true) > 1


def test_k1_in_the_reward_follows_the_sequence_kl(worlds):
    """grad E[sum d] = E[g sum d] + E[g], and the second term is 0. The first is REINFORCE with d as a cost."""
    pi, ref = worlds
    assert_equal(pull(pi, ref, "k1", where="reward"), pi.grad(sequence_kl(pi, ref)))


def test_the_regularised_objective_is_a_distance_to_the_best_policy():
    """Let pi* = ref exp(R / beta) / Z. Then R = beta (log pi* - log ref + log Z), and so

        E[R] - beta KL(pi || ref) = beta log Z - beta KL(pi || pi*)

    RL with a KL penalty therefore has one optimum, pi*, and the library's gradient leads there.
    """
    pi, ref = World(), World(transformer(seed=2))
    tilted = ref.chance * (pi.reward / BETA).exp()
    to_best = pi.probability @ (pi.probability / (tilted / tilted.sum())).log()
    assert_equal(pi.probability @ pi.reward - BETA * sequence_kl(pi, ref), BETA * tilted.sum().log() - BETA * to_best)

    mean = pi.mean(REINFORCE, fields={"ref_logp": ref.logp.detach()}, kl_coef=BETA, kl_in="reward", baseline="none")
    assert_equal(mean, pi.grad(-BETA * to_best))
