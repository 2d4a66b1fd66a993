"""What an algorithm sees of a batch: each reward, each row's problem and task, and tensors of its own."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import nanorl
from nanorl import Episode, Rollouts, UserError
from nanorl.losses.grpo import GRPO
from tests.rewards import odd_share
from tests.support import CPU, QUICK, write_rows

ROWS = [{"prompt": "q" * (1 + level), "completion": "a", "level": level} for level in range(10)]


def even_level(level):
    return [None if each % 2 else float(each) for each in level]


def never(completions):
    return [None] * len(completions)


def source_of(model, algo="grpo", **settings):
    policy = nanorl.load(model, device="cpu")
    hp = nanorl.Hyperparameters(prompts_per_step=4, group_size=3, max_new_tokens=8, **settings)
    return policy, nanorl.make_source(policy, ROWS, [odd_share, (even_level, 0.5), never], hp, algo=algo)


def test_each_row_knows_its_problem_and_each_rewards_own_value(model):
    policy, source = source_of(model)
    batch = source.collect(policy.model)
    levels = torch.tensor([batch.dataset[index].columns["level"] for index in batch.problem])
    assert torch.equal(batch.prompt_length, 1 + levels) and len(levels.unique()) == 4
    expected = levels.float().masked_fill(levels % 2 == 1, math.nan)
    torch.testing.assert_close(batch.rewards["even_level"], expected, equal_nan=True)
    torch.testing.assert_close(batch.score, batch.rewards["odd_share"] + 0.5 * expected.nan_to_num())
    assert batch.rewards["never"].isnan().all() and (batch.reward_weights["even_level"] == 0.5).all()


def test_a_batch_of_a_mixture_names_its_tasks_and_has_the_rewards_of_those_that_it_lacks(model, tmp_path, no_curves):
    train, held_out = write_rows(tmp_path / "train.jsonl", ROWS[:3]), write_rows(tmp_path / "test.jsonl", ROWS[3:])
    settings = QUICK | {"model": model, "out": tmp_path / "run", "steps": 0}
    files = {"data": train, "eval_data": held_out}
    with nanorl.Run(nanorl.Config(tasks={"odd": files, "short": files | {"reward": "length"}}, **settings)) as run:
        both, one = (run.source.collect(run.trainer.policy.model, problems) for problems in ([4, 1], [1]))
    assert both.task.tolist() == ["short"] * 3 + ["odd"] * 3 and both.dataset[4].prompt == "qq"
    assert both.rewards["length"].isnan().tolist() == [False] * 3 + [True] * 3
    assert one.rewards["length"].isnan().all() and not one.rewards["odd_share"].isnan().any()


def test_rewards_tasks_and_extras_are_cut_and_joined_with_their_rows():
    def batch_of(task, length, rewards):
        episodes = [Episode([1], completion=[2] * length, log={"task": task, "rewards": each}) for each in rewards]
        batch = Rollouts.of(episodes, CPU)
        return batch.with_extras(acted=batch.acted, pair=torch.full((len(batch), 7), length))

    batch = Rollouts.join([batch_of("sums", 1, [{"a": 1.0}, {"a": None}]), batch_of("a game", 3, [{"b": 2.0}])])
    assert batch.task.tolist() == ["sums", "sums", "a game"]
    assert batch.rewards["a"].nan_to_num(9).tolist() == [1, 9, 9] and batch.rewards["b"].nan_to_num(9)[0] == 9
    assert torch.equal(batch.extras["acted"], batch.acted) and batch.extras["pair"].shape == (3, 7)
    for rows in (slice(2, 3), torch.tensor([2]), batch.length == 4, batch.task == "a game"):
        part = batch[rows]
        assert (part.task.tolist(), part.rewards["b"].tolist()) == (["a game"], [2])
        assert part.extras["pair"].tolist() == [[3] * 7]


def test_the_loss_gets_the_extras_of_its_own_rows_in_every_micro_batch(model):
    sizes = []

    def shape(batch, hp):
        return batch.with_extras(score=batch.score, tokens=batch.tokens)

    def token_loss(logp, batch, hp):
        assert torch.equal(batch.extras["score"], batch.score) and torch.equal(batch.extras["tokens"], batch.tokens)
        sizes.append(len(batch))
        return GRPO.token_loss(logp, batch, hp)

    algorithm = replace(GRPO, shape=shape, token_loss=token_loss)
    policy, source = source_of(model, algorithm, mini_batches=2, micro_batch_tokens=20)
    nanorl.Trainer(algorithm, source.hp, policy.learner(1e-3)).step(source.collect(policy.model))
    assert sum(sizes) == 12 and len(sizes) > 2


@pytest.mark.parametrize("extra", [torch.zeros(3), torch.tensor(1.0), [0.0, 1.0]])
def test_an_extra_needs_a_value_for_each_row(extra):
    with pytest.raises(UserError, match="the extra mine must be a tensor whose first axis is the 2 rows"):
        Rollouts.of([Episode([1]), Episode([2])], CPU).with_extras(mine=extra)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_chosen_problems_get_fresh_random_numbers_that_depend_only_on_the_cursor(kind, model):
    policy, source = source_of(model)
    chosen = [7, 7, 0, 3, 9]  # more than prompts_per_step
    first, second = (source.collect(policy.model, problems=kind(chosen)) for _ in range(2))
    assert first.by_group(first.problem).tolist() == [[index] * 3 for index in chosen]
    assert first.tokens[:3].tolist() != first.tokens[3:6].tolist() and first.tokens.tolist() != second.tokens.tolist()
    resumed = replace(source, cursor=5)
    assert torch.equal(resumed.collect(policy.model, problems=chosen).tokens, second.tokens)


def test_a_filter_drops_chosen_problems_and_adds_no_others(model):
    policy, source = source_of(model, replace(GRPO, keep=lambda batch, hp: batch.by_group(batch.problem)[:, 0] != 2))
    assert source.collect(policy.model, problems=range(7)).problem[::3].tolist() == [0, 1, 3, 4, 5, 6]
    assert source.collect(policy.model, problems=[2, 1]).problem.tolist() == [1] * 3


def test_sft_takes_chosen_problems_too(model):
    policy = nanorl.load(model, device="cpu")
    batch = nanorl.make_source(policy, ROWS, algo="sft").collect(policy.model, problems=[4, 1])
    assert batch.problem.tolist() == [4, 1] and batch.prompt_length.tolist() == [5, 2]


@pytest.mark.parametrize("problems", [[], [10], [-1], [1.0], [True], [[1]], "12", 3, torch.tensor(3)])
def test_problems_that_are_no_indices_are_refused_before_anything_is_used_up(problems, model):
    policy, source = source_of(model)
    with pytest.raises(UserError, match="problems must be a list of one or more whole numbers from 0 to 9"):
        source.collect(policy.model, problems=problems)
    assert (source.cursor, source.steps) == (0, 0)
