"""Learning from comparisons, and choosing the best of N. D = r_chosen - r_rejected is a pair's margin."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from nanorl import Hyperparameters, Learner, Trainer, sequence_scores
from nanorl.losses.bradley_terry import REWARD_MODEL, margins, pair_loss
from nanorl.losses.rejection import REJECTION
from tests.identities.world import ARCH, World, assert_equal, every_group, noise
from tests.internals import best_of_k

PAIRS = torch.tensor(list(itertools.permutations(range(15), 2)))  # every (chosen, rejected)


def reward_model():
    weights = World().model.get_parameter
    head = noise(3, 1, ARCH.width)
    return Learner(
        replace(ARCH, scalar_head=True),
        lambda name: head if name == "head.weight" else weights(name),
        torch.device("cpu"),
        torch.float64,
        lr=0,
        max_grad_norm=0,
    )


def test_the_loss_is_the_bradley_terry_likelihood():
    """P(chosen wins) = exp(r_c) / (exp(r_c) + exp(r_r)). Divide through by exp(r_c), and that is sigmoid(D)."""
    scores = sequence_scores(reward_model().model, World().rows)[PAIRS]
    strength = scores.exp()
    assert_equal((-pair_loss(scores.flatten())).exp(), strength[:, 0] / strength.sum(-1))


@pytest.mark.parametrize("micro_batch_tokens", [1, 30, 10**6])
def test_the_gradient_is_minus_sigmoid_of_minus_d_times_grad_d(micro_batch_tokens):
    """d/dD of -log sigmoid(D) is -(1 - sigmoid(D)): a pair pulls in proportion to the chance of getting it wrong."""
    learner, rows, pairs, seen = reward_model(), World().rows, PAIRS[::13], []
    parameters = list(learner.model.parameters())
    d = margins(sequence_scores(learner.model, rows)[pairs.flatten()])
    expected = torch.autograd.grad((-torch.sigmoid(-d).detach() * d).mean(), parameters)

    learner.optimizer.register_step_pre_hook(lambda *_: seen.extend(p.grad for p in parameters))
    batch = replace(rows[pairs.flatten()], group=torch.arange(len(pairs)).repeat_interleave(2))
    Trainer(REWARD_MODEL, Hyperparameters(micro_batch_tokens=micro_batch_tokens), learner).step(batch)
    for actual, wanted in zip(seen, expected, strict=True):
        assert_equal(actual, wanted)


def test_a_shift_for_each_prompt_changes_nothing():
    """Both answers of a pair have one prompt, so its shift cancels in D."""
    scores, shift = noise(0, 50, 2), 100 * noise(1, 50, 1)
    assert_equal(pair_loss((scores + shift).flatten()), pair_loss(scores.flatten()))


def test_enough_pairs_give_back_the_true_scores_up_to_a_constant_for_each_prompt():
    """In the limit, i beats j in a share p = sigmoid(t_i - t_j) of their meetings. Their loss is then a cross-entropy,
    -p log sigmoid(D) - (1 - p) log sigmoid(-D), which is lowest where D = t_i - t_j. Nothing ties two prompts together.
    """
    offsets = []
    for prompt in (1, 2):
        true, scores = noise(prompt, 15), noise(10 + prompt, 15)
        share = margins(true[PAIRS.flatten()]).sigmoid()
        for _ in range(300):
            scores = scores - 0.2 * torch.func.grad(lambda r, p=share: p @ pair_loss(r[PAIRS.flatten()]))(scores)
        offsets.append((scores - true).mean())
        assert_equal(scores - true, offsets[-1])
    assert abs(offsets[0] - offsets[1]) > 0.01


def best_of(world, n):  # [15]: how often each completion is the best of n
    groups = every_group(n)
    winners = groups.gather(1, world.reward[groups].argmax(-1, keepdim=True))[:, 0]
    return torch.zeros_like(world.chance).index_add(0, winners, world.chance[groups].prod(-1))


@pytest.mark.parametrize("n", [2, 3, 4])
def test_best_of_n_stays_within_log_n_minus_n_minus_one_over_n_of_the_policy(n):
    """Give each draw its quantile u of reward, which is uniform. The best of n has density n u^(n - 1), whose KL from
    uniform is log n - (n - 1) / n. A completion is a whole stretch of u, and merging outcomes can only lower a KL.
    """
    world = World()
    order = world.reward.argsort()
    best, at_most = best_of(world, n), world.chance[order].cumsum(0)
    assert_equal(best[order], at_most**n - (at_most - world.chance[order]) ** n)
    bound = math.log(n) - (n - 1) / n
    assert 0.7 * bound < best @ (best / world.chance).log() <= bound


def test_rejection_sampling_is_sft_towards_best_of_n():
    """It imitates the winner, so it follows E_best[g / length], less the groups in which all three are the same."""
    world = World()
    imitated = best_of(world, 3) - world.chance**3
    assert_equal(world.mean(REJECTION, group=3), (imitated / world.length) @ world.scores)


def test_the_reported_best_of_k_is_unbiased():
    """It averages the best of every k among the n samples, and each such subset is itself k fair draws."""
    world, groups = World(), every_group(3)
    estimates = torch.tensor([best_of_k(group, 2) for group in world.reward[groups].tolist()], dtype=torch.float64)
    assert_equal(world.chance[groups].prod(-1) @ estimates, best_of(world, 2) @ world.reward)
