"""A world small enough to list everything that can happen in it.

The policy is the real transformer in float64, with three tokens: STOP, 1 and 2. A completion has at most three
tokens, so there are 15: STOP; 1 or 2 and then STOP; and twelve of full length. An expectation is then a sum of
15 terms, or of 15^3 = 3,375 for a group of three, and the true gradient is autograd of the expected reward.

Notation in these tests: R is a completion's reward and J = E[R]. g_t = grad log pi(token t) is a token's score,
and g is their sum. A state is the tokens so far.
"""

import functools
import itertools
from dataclasses import replace

import torch

from nanorl import Hyperparameters, Rollouts
from nanorl.logprobs import token_logprobs
from nanorl.loop import weighted_loss, with_advantages
from nanorl.model import Architecture, Transformer
from nanorl.rollouts import Episode

STOP = 0
COMPLETIONS = [[STOP], [1, STOP], [2, STOP], *map(list, itertools.product([1, 2], [1, 2], [STOP, 1, 2]))]
ARCH = Architecture(vocab=3, width=4, layers=1, heads=2, kv_heads=1, head_dim=2, mlp_width=4)


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def transformer(seed, nudge=0.0):
    """A random policy. `nudge` moves it that far along a fixed direction, as an update would."""
    model = Transformer(ARCH).double()
    for i, parameter in enumerate(model.parameters()):
        parameter.data = 0.6 * noise(100 * seed + i, *parameter.shape) + nudge * noise(9000 + i, *parameter.shape)
    return model


class World:
    """One prompt, and its 15 completions as the rows of a batch."""

    def __init__(self, model=None, prompt=1, reward=None):
        self.model = model or transformer(seed=1)
        self.reward = 1 + noise(7, 15) if reward is None else reward.double()  # [15]
        episodes = [Episode([prompt], 0, c, [0.0] * len(c), finished=c[-1] == STOP) for c in COMPLETIONS]
        rows = Rollouts.of(episodes, torch.device("cpu"), torch.float64)
        self.logp, self.entropy = token_logprobs(self.model, rows)  # [15, time], with gradients
        self.rows = replace(rows, score=self.reward, old_logp=self.logp.detach(), sampler_logp=self.logp.detach())
        self.probability = self.logp.sum(-1).exp()  # [15], with gradients
        self.chance = self.probability.detach()  # the same, held constant
        self.length = rows.acted.sum(-1).double()

    def grad(self, scalar):
        gradients = torch.autograd.grad(scalar, list(self.model.parameters()), retain_graph=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def true_gradient(self, reward=None):
        return self.grad(self.probability @ (self.reward if reward is None else reward))

    @functools.cached_property
    def token_scores(self):  # [15, time, parameters]: g_t
        return torch.stack([self.grad(logp) for logp in self.logp.flatten()]).view(*self.logp.shape, -1)

    @property
    def scores(self):  # [15, parameters]: g
        return self.token_scores.sum(1)

    def given_state(self, x):  # [15, time] -> the same
        """E[x_t | the tokens before t], with gradients."""
        tokens, columns = self.rows.tokens, []
        for t in range(tokens.shape[1]):
            same_state = (tokens[:, None, :t] == tokens[None, :, :t]).all(-1).double()  # [15, 15]
            columns.append(same_state @ (self.probability * x[:, t]) / (same_state @ self.probability))
        return torch.stack(columns, dim=1) * self.rows.acted

    def loss_and_estimate(self, algorithm, picked, hp, **fields):
        """The library's loss on the batch of rows `picked`, and minus its gradient: the estimate of grad J."""
        batch = with_advantages(algorithm, replace(self.rows, **fields)[picked], hp)
        batch = replace(batch, weight=algorithm.weights(batch, hp))
        logp = self.logp.detach()[picked].requires_grad_()
        loss = weighted_loss(algorithm, logp, torch.zeros_like(logp), batch, hp).sum()
        (d_logp,) = torch.autograd.grad(loss, logp)
        # The chain rule by hand saves thousands of passes through the model. test_world.py checks the shortcut.
        return loss.detach(), -torch.einsum("rt,rtp->p", d_logp, self.token_scores[picked])

    def mean_and_variance(self, algorithm, group=1, fields=None, **settings):
        """Of the estimate, over every possible group. The variance is summed over the parameters."""
        hp = Hyperparameters(group_size=group, max_new_tokens=3, **settings)
        groups = every_group(group)
        # A group's order changes nothing, so each set of rows is run once.
        distinct, index = groups.sort(-1).values.unique(dim=0, return_inverse=True)
        estimates = torch.stack([self.loss_and_estimate(algorithm, g, hp, **fields or {})[1] for g in distinct])[index]
        chance = self.chance[groups].prod(-1)
        mean = chance @ estimates
        return mean, chance @ (estimates - mean).square().sum(-1)

    def mean(self, algorithm, group=1, fields=None, **settings):
        return self.mean_and_variance(algorithm, group, fields, **settings)[0]


def every_group(size):  # [15^size, size]
    return torch.tensor(list(itertools.product(range(15), repeat=size)))


def token_rewards(rows):  # [rows, time]
    """A reward for each token, which depends on that token and the one before it."""
    table = 1 + noise(11, 3, 3)
    return table[rows.tokens.roll(1, dims=1), rows.tokens] * rows.acted


def paid_per_token(algorithm):
    return replace(algorithm, shape=lambda batch, hp: replace(batch, reward=token_rewards(batch)))


def from_here_on(x):  # [rows, time] -> the sum over t and all later tokens
    return x.flip(1).cumsum(1).flip(1)


def assert_equal(actual, expected):
    actual, expected = (torch.as_tensor(x, dtype=torch.float64).detach() for x in (actual, expected))
    torch.testing.assert_close(actual, expected.expand_as(actual), atol=1e-10, rtol=0)


def degrees_between(a, b):
    return float(torch.cosine_similarity(a, b, dim=0).clamp(-1, 1).acos().rad2deg())
