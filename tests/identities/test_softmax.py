"""The closed forms that the kernel's backward pass uses. z = logits / temperature, and p = softmax(z)."""

from dataclasses import replace

import pytest
import torch

from nanorl import Hyperparameters
from nanorl.engine.chunked_logits import softmax_backward, softmax_forward
from nanorl.loop import weighted_loss
from nanorl.losses.reinforce import REINFORCE
from tests.identities.world import World, assert_equal, noise

CHOSEN = torch.tensor([0, 1, 2, 1])
ONES, ZEROS = torch.ones(4, dtype=torch.float64), torch.zeros(4, dtype=torch.float64)


def by_autograd_and_by_formula(temperature, of, d_logp, d_entropy):
    logits = (2 * noise(0, 4, 3)).requires_grad_()
    of(torch.distributions.Categorical(logits=logits / temperature)).sum().backward()
    _, entropy, log_z = softmax_forward(logits.detach(), CHOSEN, temperature)
    return logits.grad, softmax_backward(logits.detach(), CHOSEN, temperature, entropy, log_z, d_logp, d_entropy)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_the_gradient_of_a_log_prob_is_onehot_minus_p(temperature):
    """log p_a = z_a - log Z, and d log Z / d z_j = p_j. The chain rule then divides by the temperature."""
    assert_equal(*by_autograd_and_by_formula(temperature, lambda p: p.log_prob(CHOSEN), ONES, ZEROS))


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_the_gradient_of_the_entropy_is_minus_p_times_log_p_plus_h(temperature):
    """d p_i / d z_j = p_i (onehot_ij - p_j), so dH / d z_j = -sum_i (log p_i + 1) p_i (onehot_ij - p_j).

    The 1 drops out, since the p_i always add up to 1. That leaves -p_j (log p_j + H).
    """
    assert_equal(*by_autograd_and_by_formula(temperature, lambda p: p.entropy(), ZEROS, ONES))


def test_the_entropy_bonus_climbs_the_entropy_of_each_state():
    """H(state) = E[-log pi(token) | state], here from the enumeration, and in the library from the closed form."""
    world = World()
    enumerated = world.given_state(-world.logp)
    assert_equal(world.entropy, enumerated)
    batch = replace(world.rows, weight=world.chance[:, None] * world.rows.acted)
    loss = weighted_loss(REINFORCE, world.logp, world.entropy, batch, Hyperparameters(entropy_coef=0.5)).sum()
    assert_equal(-world.grad(loss), 0.5 * world.grad(world.chance @ enumerated.sum(-1)))
