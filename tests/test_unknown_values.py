"""A batch says what it knows. What it does not know is an error, and never a zero."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import nanorl
from nanorl import Episode, Hyperparameters, Rollouts, UserError
from nanorl.losses import ppo
from nanorl.losses.dapo import DAPO
from nanorl.losses.grpo import GRPO
from tests.sums import FEW_SUMS, train
from tests.support import CASES, CPU


def scored(*rewards, prompt=1, group=0):
    return Rollouts.of([Episode([prompt], group, [2], [-1.0], True, reward=reward) for reward in rewards], CPU)


@pytest.mark.parametrize(
    ("name", "need"),
    [
        ("ref_logp", "reference"),
        ("old_value", "critic"),
        ("value_target", "critic"),
        ("greedy_score", "greedy_baseline"),
    ],
)
def test_a_value_that_nobody_recorded_is_an_error_and_one_given_by_hand_is_kept(name, need):
    batch = scored(0.0, 1.0)
    with pytest.raises(UserError, match=f"batch.{name}, an Algorithm must set {need}=True"):
        getattr(batch, name)
    given = replace(replace(batch, **{name: torch.zeros(2)}), **{name: torch.tensor([3.0, 4.0])})
    assert getattr(Rollouts.join([given[1:], given]), name).tolist() == [4, 3, 4]
    with pytest.raises(UserError):
        getattr(Rollouts.join([given, batch]), name)
    with pytest.raises(TypeError, match="no field"):
        replace(batch, **{name + "s": batch.score})


def test_a_kl_term_or_a_loss_without_its_reference_is_refused(model, tmp_path):
    with pytest.raises(UserError, match="ref_logp"):
        nanorl.with_advantages(GRPO, scored(0.0, 1.0), Hyperparameters(kl_coef=0.1))
    with pytest.raises(UserError, match="ref_logp, an Algorithm must set reference=True"):
        train(model, tmp_path, algo=CASES / "reads_ref_logp.py")


@pytest.mark.parametrize(
    ("shape", "said"),
    [
        (lambda batch, hp: replace(batch, score=batch.score - 1), "changed batch.score"),
        (lambda batch, hp: (batch.score.mul_(2), batch)[1], "changed batch.score"),
        (lambda batch, hp: replace(batch, advantage=batch.reward), "changed batch.advantage"),
        (lambda batch, hp: batch.reward, "must return the batch"),
    ],
)
def test_a_shape_that_would_have_no_effect_is_refused(shape, said):
    batch = scored(0.0, 1.0, math.nan)
    nanorl.with_advantages(replace(GRPO, shape=lambda batch, hp: batch[:]), batch, Hyperparameters())
    with pytest.raises(UserError, match=said):
        nanorl.with_advantages(replace(GRPO, shape=shape), batch, Hyperparameters())


def test_log_probs_are_at_the_batchs_temperature_unless_given_another(model):
    policy = nanorl.load(model, dtype="float32")
    source = nanorl.make_source(policy, FEW_SUMS, hp=Hyperparameters(temperature=0.6, max_new_tokens=4), algo="grpo")
    cool, greedy = (
        Rollouts.of(nanorl.generate(policy.model, [[1]], [0], max_new_tokens=4, stop_ids=[], temperature=t), CPU)
        for t in (0.6, 0)
    )
    for batch in (source.collect(policy.model)[:8], cool, greedy):
        torch.testing.assert_close(nanorl.token_logprobs(policy.model, batch)[0], batch.sampler_logp)
    assert not torch.allclose(nanorl.token_logprobs(policy.model, cool, 1.0)[0], cool.sampler_logp, atol=0.01)
    with pytest.raises(UserError, match="different temperatures"):
        nanorl.token_logprobs(policy.model, Rollouts.join([cool, greedy]))


def test_a_token_that_the_sampler_was_sure_of_gets_its_importance_weight():
    batch = Rollouts.of([Episode([1], 0, [2], [0.0]), Episode([1], 0, [2])], CPU)
    batch = replace(batch, old_logp=batch.acted * math.log(0.5))
    assert ppo.sampler_correction(batch, Hyperparameters())[:, 1].tolist() == pytest.approx([0.5, 1])


def test_groups_with_one_number_and_one_prompt_stay_apart():
    hp = Hyperparameters(prompts_per_step=2, group_size=2)
    tied_between = Rollouts.join([scored(0.0, 1.0), scored(1.0, 1.0, prompt=5), scored(2.0, 3.0)])
    for rounds in ([scored(0.0, 1.0), scored(2.0, 3.0)], [tied_between]):
        batch = nanorl.fill_batch(rounds, DAPO, hp)
        assert batch.by_group(batch.score).tolist() == [[0, 1], [2, 3]]
    numbered = (scored(0.0, 1.0, group=number) for number in itertools.count(9, -2))
    assert nanorl.fill_batch(numbered, DAPO, hp).group.tolist() == [9, 9, 7, 7]


def test_keep_can_read_the_total_reward():
    algorithm = replace(GRPO, keep=lambda batch, hp: batch.total_reward().sum(-1) > 0)
    assert len(nanorl.fill_batch([scored(0.0, 1.0)], algorithm, Hyperparameters())) == 2


def test_a_score_that_would_overflow_is_refused(model, tmp_path):
    with pytest.raises(UserError, match=r"returned 1e\+20"):
        train(model, tmp_path, reward=lambda completions: [1e20] * len(completions))
    with pytest.raises(UserError, match="float32 cannot train on"):
        nanorl.Trainer(GRPO, Hyperparameters(), nanorl.load(model).learner(1e-3)).step(scored(0.0, 1e20))
