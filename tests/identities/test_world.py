"""The enumeration in world.py is the truth about the sampler and the trainer, and not a model of them."""

from dataclasses import replace

import pytest
import torch

from nanorl import Hyperparameters
from nanorl.learner import Learner
from nanorl.loop import Trainer
from nanorl.losses.built_in import BUILT_IN
from nanorl.sampler import generate
from tests.identities.world import ARCH, COMPLETIONS, STOP, World, assert_equal, transformer


def test_the_fifteen_completions_are_all_that_can_happen():
    """Their probabilities add up to 1 only if the stop token counts, and the shift by one is right."""
    world = World()
    assert_equal(world.chance.sum(), 1)
    assert world.chance.min() > 1e-3 and world.true_gradient().norm() > 0.1  # so no identity holds by being 0 = 0


def test_the_sampler_draws_them_with_those_probabilities():
    world = World()
    episodes = generate(world.model, [[1]], [0], samples=5000, max_new_tokens=3, stop_ids=[STOP], max_rows=5000)
    drawn = torch.tensor([COMPLETIONS.index(episode.completion) for episode in episodes])
    assert_equal([sum(episode.logp) for episode in episodes], world.chance.log()[drawn])
    expected = 5000 * world.chance
    assert ((drawn.bincount(minlength=15) - expected) ** 2 / expected).sum() < 36.1  # chi-squared(14) at 0.999


@pytest.mark.parametrize("kl_in", ["reward", "loss"])  # only the first has a separate pass for the old log-probs
@pytest.mark.parametrize("name", ["reinforce", "rloo", "grpo", "dr-grpo", "dapo"])
def test_the_trainer_steps_along_the_estimate_that_these_tests_enumerate(name, kl_in):
    world, reference, picked = World(), World(transformer(seed=2)), torch.tensor([0, 2, 6])
    sizes = {"prompts_per_step": 1, "group_size": 3, "mini_batches": 1, "micro_batch_tokens": 4}
    hp = BUILT_IN[name].with_defaults(Hyperparameters(**sizes, kl_coef=0.1, kl_in=kl_in, kl_estimator="k2"))
    policy = Learner(ARCH, world.model.get_parameter, torch.device("cpu"), torch.float64, lr=0, max_grad_norm=0)
    seen = []
    policy.optimizer.register_step_pre_hook(lambda *_: seen.extend(p.grad.flatten() for p in policy.model.parameters()))

    unweighed = replace(world.rows, old_logp=torch.zeros_like(world.logp))[picked]
    Trainer(BUILT_IN[name], hp, policy, reference.model).step(unweighed)

    _, estimate = world.loss_and_estimate(BUILT_IN[name], picked, hp, ref_logp=reference.logp.detach())
    assert_equal(-torch.cat(seen), estimate)
