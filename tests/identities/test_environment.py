"""The policy gradient needs no model of the environment, even of a random one that pays at every turn.

The game has two turns. An action is STOP, or one other token and then STOP, or two other tokens. After the first, the
environment tosses a coin whose bias depends on the action, pays, and shows the coin. After the second it pays again.
That makes 7 x 2 x 7 episodes, and we play every one of them through the real sampler.
"""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from nanorl import Env, Hyperparameters, Rollouts, Sampling, Step, play, sampler, token_logprobs, with_advantages
from nanorl.engine import decoder, scheduler
from nanorl.loop import weighted_loss
from nanorl.losses import ppo
from nanorl.losses.reinforce import REINFORCE
from tests.identities.world import STOP, assert_equal, noise, transformer

ACTIONS = [[STOP], *map(list, itertools.product([1, 2], [STOP, 1, 2]))]
COINS = [[1], [2, 2]]  # as observations
HEADS = noise(1, 7).sigmoid()  # [first action]
FIRST_REWARD, SECOND_REWARD = noise(2, 7, 2), noise(3, 7, 2, 7)
OUTCOMES = list(itertools.product(range(7), range(2), range(7)))


class CoinGame(Env):
    def __init__(self, coin):
        self.coin, self.first = coin, None

    def reset(self):
        return [1]

    def ends_turn(self, action):
        return action in ACTIONS

    def step(self, action):
        if self.first is None:
            self.first = ACTIONS.index(action)
            return Step(observation=COINS[self.coin], reward=float(FIRST_REWARD[self.first, self.coin]))
        return Step(reward=float(SECOND_REWARD[self.first, self.coin, ACTIONS.index(action)]), terminated=True)


def played(model, first, coin, second):
    """The sampler's episode, when its draws happen to be these actions."""
    script = iter(ACTIONS[first] + ACTIONS[second])

    def draw(logits, *settings):
        token = next(script)
        return torch.tensor([token]), logits.log_softmax(-1)[:, token]

    with mock.patch.object(sampler, "draw", draw), mock.patch.object(decoder, "draw", draw):
        return play(model, [[CoinGame(coin)]], [0], Sampling(max_new_tokens=9))[0]


class Game:
    def __init__(self):
        self.model = transformer(seed=1)
        episodes = [played(self.model, *outcome) for outcome in OUTCOMES]
        self.batch = Rollouts.of(episodes, torch.device("cpu"), torch.float64)
        self.logp, _ = token_logprobs(self.model, self.batch)
        first, coin, second = torch.tensor(OUTCOMES).T
        coin_chance = torch.where(coin == 1, HEADS[first], 1 - HEADS[first])
        self.probability = self.logp.sum(-1).exp() * coin_chance  # [episodes], with gradients
        self.rewards = FIRST_REWARD[first, coin], SECOND_REWARD[first, coin, second]

    def grad(self, scalar):
        gradients = torch.autograd.grad(scalar, list(self.model.parameters()), retain_graph=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def expected_estimate(self, algorithm, hp, **fields):
        batch = with_advantages(algorithm, replace(self.batch, old_logp=self.logp.detach(), **fields), hp)
        batch = replace(batch, weight=batch.mask * self.probability.detach()[:, None])
        return -self.grad(weighted_loss(algorithm, self.logp, torch.zeros_like(self.logp), batch, hp).sum())


@pytest.fixture(scope="module", params=["the plain loop", "the scheduler"])
def game(request):
    with mock.patch.object(scheduler, "is_needed", lambda *_: request.param == "the scheduler"):
        return Game()


def test_the_episodes_are_all_that_can_happen_and_the_trainer_agrees_with_the_sampler(game):
    assert_equal(game.probability.sum(), 1)
    assert_equal(game.logp, game.batch.sampler_logp)


def test_reward_to_go_gives_the_true_gradient(game):
    true_gradient = game.grad(game.probability @ sum(game.rewards))
    assert_equal(game.expected_estimate(REINFORCE, Hyperparameters(baseline="none")), true_gradient)
    assert true_gradient.norm() > 0.1


def test_so_does_gae_with_any_critic_of_the_state(game):
    unwhitened = replace(REINFORCE, advantages=lambda b, hp: ppo.gae(b.reward, b.old_value, b.mask, 1.0, 1.0))
    value = (game.batch.tokens.cumsum(-1) - game.batch.tokens).double().sin()  # from the tokens before this one
    estimate = game.expected_estimate(unwhitened, Hyperparameters(), old_value=value)
    assert_equal(estimate, game.grad(game.probability @ sum(game.rewards)))


def test_the_second_turn_gets_no_credit_for_the_firsts_reward(game):
    advantage = with_advantages(REINFORCE, game.batch, Hyperparameters(baseline="none")).advantage
    assert_equal(advantage[:, 1], sum(game.rewards))
    assert_equal(advantage[range(len(advantage)), game.batch.length - 1], game.rewards[1])


def test_no_gradient_reaches_an_observation(game):
    hp = Hyperparameters(baseline="none")
    batch = with_advantages(REINFORCE, game.batch, hp)
    batch = replace(batch, weight=REINFORCE.weights(batch, hp))
    logp = torch.full_like(game.logp, -1.0, requires_grad=True)
    (gradient,) = torch.autograd.grad(weighted_loss(REINFORCE, logp, torch.zeros_like(logp), batch, hp).sum(), logp)
    for row, (first, coin, second) in enumerate(OUTCOMES):
        expected = [False] + [True] * len(ACTIONS[first]) + [False] * len(COINS[coin]) + [True] * len(ACTIONS[second])
        assert (gradient[row, : len(expected)] != 0).tolist() == expected
