"""Edge cases of the losses, on numbers small enough to check by hand."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from nanorl import Config, Hyperparameters, UserError
from nanorl.collect import fill_batch
from nanorl.loop import Update, weighted_loss, with_advantages
from nanorl.losses import dapo, grpo, kl, ppo, reinforce
from nanorl.losses.built_in import BUILT_IN
from nanorl.report import metrics
from tests.support import RL_ALGORITHMS, batch_of

HP = Hyperparameters()
NAN = math.nan


@pytest.mark.parametrize("weights", [ppo.token_mean, grpo.sequence_mean])
def test_a_fully_masked_row_does_not_dilute_the_mean(weights):
    assert (weights(batch_of([[1, 1], [0, 0]]), HP) * 2).sum() == 2


@pytest.mark.parametrize("name", RL_ALGORITHMS)
def test_only_masked_rows_give_zero_loss_zero_gradient_and_finite_metrics(name):
    algorithm = BUILT_IN[name]
    hp = Hyperparameters(**algorithm.defaults, kl_coef=0.1, entropy_coef=0.1)
    batch = with_advantages(algorithm, batch_of([[1, 1], [1, 0]], score=[NAN, NAN]), hp)
    batch = replace(batch, weight=algorithm.weights(batch, hp))
    logp = torch.full((2, 2), -1.0, requires_grad=True)
    loss = weighted_loss(algorithm, logp, -logp, batch, hp).sum()
    loss.backward()
    assert loss == 0 and not logp.grad.any()
    epochs = [[Update(batch, logp.detach(), -logp.detach(), 0.0, 0.0, 0.0, 0.0)]]
    trainer = SimpleNamespace(algorithm=algorithm, hp=hp, teacher=None, policy=SimpleNamespace(loss_scale=None))
    row = metrics.step_metrics(trainer, epochs)
    assert all(map(math.isfinite, row.values())), row


@pytest.mark.parametrize(("n", "reward"), [(8, 0.35), (16, -0.6)])
def test_equal_float32_rewards_give_exactly_no_advantage(n, reward):
    batch = batch_of([[1]] * n, score=[reward] * n)
    for name in ("rloo", "grpo", "dr-grpo", "dapo"):
        assert not with_advantages(BUILT_IN[name], batch, HP).advantage.any()
    assert not dapo.informative(batch, Hyperparameters(dynamic_sampling=True)).any()


@pytest.mark.parametrize("name", RL_ALGORITHMS)
def test_a_group_of_one_is_refused_only_for_group_baselines(name):
    if name in ("reinforce", "remax", "ppo"):
        assert Config(algo=name, group_size=1).group_size == 1
    else:
        with pytest.raises(UserError, match="--group-size of at least 2"):
            Config(algo=name, group_size=1)


def test_returns_and_gae_step_over_masked_tokens():
    mask, reward = torch.tensor([[1, 0, 0, 1]]).bool(), torch.tensor([[0.0, 7, 7, 1]])
    assert reinforce.reward_to_go(reward, mask, 0.5).tolist() == [[0.5, 0, 0, 1]]
    for junk in (0.0, 99.0):
        assert ppo.gae(reward, torch.tensor([[0.25, junk, junk, 0.5]]), mask, 0.5, 0.5).tolist() == [[0.125, 0, 0, 0.5]]


def test_an_episode_that_ends_in_tool_output_keeps_its_reward():
    batch = with_advantages(ppo.PPO, batch_of([[1, 1, 0, 0]], score=[1]), Hyperparameters(gae_lambda=1.0))
    assert batch.value_target.tolist() == [[1, 1, 0, 0]]


def test_k1_as_a_loss_is_refused():
    with pytest.raises(UserError, match="expected gradient of zero"):
        Config(algo="grpo", kl_coef=0.1, kl_estimator="k1")


@pytest.mark.parametrize("live", [0, 1])
def test_k3_stays_finite_100_nats_from_the_reference(live):
    logp = torch.tensor([-101.0], requires_grad=True)
    loss = live * kl.k3(logp, torch.tensor([-1.0]))
    loss.backward()
    assert loss.isfinite() and logp.grad.isfinite()


def test_dapo_filters_on_the_score_before_its_length_penalty():
    hp = Hyperparameters(dynamic_sampling=True, max_new_tokens=4, overlong_buffer=0.5)
    shaped = with_advantages(dapo.DAPO, batch_of([[1, 1, 0], [1, 1, 1]], score=[0, 0]), hp)
    assert shaped.total_reward().tolist() == [[0, -0.5]]
    assert not dapo.informative(shaped, hp).any()


def test_a_masked_overlong_row_gets_no_weight_but_counts_in_its_group():
    hp = Hyperparameters(overlong_mask=True)
    batch = with_advantages(dapo.DAPO, batch_of([[1], [1]], score=[1, 0], finished=[True, False]), hp)
    assert batch.advantage[:, 0].tolist() == pytest.approx([0.5**0.5, 0], abs=1e-5)
    assert dapo.DAPO.weights(batch, hp).tolist() == [[1], [0]]


def test_dynamic_sampling_keeps_the_first_informative_groups_and_its_refills_are_bounded():
    def collect(*scores):
        rounds = (
            batch_of([[1]] * 4, score=score, group=[2 * i, 2 * i, 2 * i + 1, 2 * i + 1])
            for i, score in enumerate(scores)
        )
        hp = Hyperparameters(dynamic_sampling=True, prompts_per_step=2, group_size=2, max_refills=2)
        return fill_batch(rounds, dapo.DAPO, hp).group.tolist()

    assert collect([0, 0, 0, 1], [1, 0, 1, 0]) == [1, 1, 2, 2]
    assert collect([0, 0, 1, 1], [0, 0, 1, 0], [0, 0, 0, 0], [1, 0, 1, 0]) == [3, 3]


@pytest.mark.parametrize(("name", "size"), [("grpo", 0.5**0.5), ("dr-grpo", 1), ("rloo", 2)])
def test_a_row_without_a_score_is_left_out_and_never_taken_for_zero(name, size):
    batch = batch_of([[1]] * 6, score=[-1, NAN, -3, 5, NAN, NAN], group=[0, 0, 0, 1, 1, 1])
    batch = with_advantages(BUILT_IN[name], batch, HP)
    assert batch.advantage[:, 0].tolist() == pytest.approx([size, 0, -size, 0, 0, 0], abs=1e-5)
    assert BUILT_IN[name].weights(batch, HP)[1] == 0


def test_the_sampler_correction_weighs_the_policy_term_and_not_the_kl():
    batch = batch_of([[1]], advantage=[[1]], old_logp=[[-1]], sampler_logp=[[-4]], ref_logp=[[-3]], weight=[[1]])
    hp = Hyperparameters(kl_coef=1.0, kl_in="loss", kl_estimator="k2")
    assert weighted_loss(grpo.GRPO, batch.old_logp, torch.zeros(1, 1), batch, hp).item() == 2 * -1 + 2


def test_ppo_whitens_advantages_over_live_tokens():
    batch = batch_of([[1, 1, 0], [1, 0, 0]], score=[3, 0])
    advantage = with_advantages(ppo.PPO, batch, Hyperparameters(gae_lambda=1.0, whiten_advantages=True)).advantage
    assert advantage.flatten().tolist() == pytest.approx([0.5**0.5, 0.5**0.5, 0, -(2**0.5), 0, 0])
