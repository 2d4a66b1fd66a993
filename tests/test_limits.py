"""A limit is not a way to win: whatever the rewards' sign, an episode that is cut off never beats one that lost."""

import itertools
import json
from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest
import torch

import nanorl
from nanorl.losses.built_in import BUILT_IN
from nanorl.run.cli import main
from tests.sums import FEW_SUMS
from tests.support import CPU, RL_ALGORITHMS, ROOT, flags, metrics, samples, train, vowel_pairs


class Letters:
    """Each try names a case, and the action must begin with a letter of that case."""

    def __init__(self, win=1.0, lose=-1.0, each_turn=0.0, tries=1):
        self.win, self.lose, self.each_turn, self.tries = win, lose, each_turn, tries

    def reset(self, seed):
        self.case = "aA"[seed % 2]
        return self.case, {"won": 0}

    def step(self, action):
        self.tries -= 1
        won = action[:1].isascii() and action[:1].isalpha() and action[0].isupper() == self.case.isupper()
        ending = self.win if won else self.lose if self.tries == 0 else 0.0
        return self.case, self.each_turn + ending, won or self.tries == 0, False, {"won": won}


class Fines:
    """Tools with state. Their reward takes no notice of whether the episode has finished."""

    rewards = itertools.cycle([0.0, -1.0, -2.0])

    def reset(self, **row):
        pass

    def wait(self):
        """Do nothing."""

    def get_reward(self):
        return next(self.rewards)


def fines(finished):
    return [-1.0 if ended else 0.0 for ended in finished]


GAMES = {
    "1 and -1": Letters,
    "1 and 0": partial(Letters, lose=0.0),
    "-1 and -4": partial(Letters, win=-1.0, lose=-4.0),
    "a charge for every turn": partial(Letters, win=0.0, lose=0.0, each_turn=-1.0, tries=3),
}


def collect(model, tokens=4, algo="grpo", data=None, reward=(), groups=16, size=4, **settings):
    policy = nanorl.load(model, device="cpu", dtype="float32")
    hp = nanorl.Hyperparameters(prompts_per_step=groups, group_size=size, max_new_tokens=tokens)
    source = nanorl.make_source(policy, data, reward, hp, algo=algo, **settings)
    return source.collect(policy.model), source


def assert_cut_off_rank_last(batch):
    assert batch.score[~batch.finished].max() <= batch.score[batch.finished].min()


@pytest.mark.parametrize("algo", [*RL_ALGORITHMS, "rejection"])
def test_no_algorithm_prefers_running_out_of_tokens_to_losing(algo, model):
    batch, source = collect(model, algo=algo, env=Letters)
    assert_cut_off_rank_last(batch)
    if algo == "ppo":
        batch = replace(batch, old_value=torch.zeros_like(batch.reward))
    batch = nanorl.with_advantages(BUILT_IN[algo], batch, source.hp)
    last = nanorl.rollouts.on_last_action(torch.ones_like(batch.score), batch.mask)
    advantage = batch.by_group((batch.advantage * last).sum(-1))  # [prompts, group]
    cut_off = batch.by_group(~batch.finished & batch.mask.any(-1))
    assert (advantage <= advantage.amin(-1, keepdim=True) + 1e-6)[cut_off].all()


@pytest.mark.parametrize(
    "task",
    [
        {"env": GAMES["-1 and -4"]},
        {"env": GAMES["a charge for every turn"], "tokens": 20},
        {"env": partial(Letters, each_turn=0.25, lose=-2.0, tries=3), "tokens": 20},
        {"data": FEW_SUMS, "reward": fines},
        {"data": FEW_SUMS, "reward": [lambda finished: [-1 if ended else None for ended in finished], "length@0.1"]},
        {"data": FEW_SUMS, "tools": Fines},
    ],
)
def test_cut_off_episodes_rank_last_whatever_pays_them(task, model):
    assert_cut_off_rank_last(collect(model, **task)[0])


def test_they_do_not_tie_with_the_others_if_those_may_all_have_won(model):
    batch, _ = collect(model, env=partial(Letters, win=-1.0, lose=-1.0))
    assert set(batch.score[~batch.finished].tolist()) == {-2}


def test_those_that_a_reward_model_has_not_judged_rank_last_too(model, tmp_path):
    judge = train(model, tmp_path / "judge", algo="reward", reward=(), data=vowel_pairs(tmp_path / "a.jsonl"), steps=1)
    assert_cut_off_rank_last(collect(model, data=FEW_SUMS, reward=judge, unfinished_score=99)[0])


def test_a_turn_that_was_not_played_is_charged_even_if_no_episode_finishes(model):
    class Endless(Letters):
        def step(self, action):
            return "a", -1.0, False, False, {}

    batch, source = collect(model, env=Endless, tokens=20)
    turns = [len(episode.log["turns"]) for episode in source.episodes]
    assert min(turns) < max(turns) and set(batch.score.tolist()) == {-max(turns)}


def test_stalling_until_the_turn_limit_is_a_loss_but_surviving_until_it_is_not(model):
    class Risky(Letters):
        def step(self, action):
            ends = len(action) % 2 == 0
            return "a", self.lose if ends else self.each_turn, ends, False, {}

    batch, _ = collect(model, env=Risky, tokens=200, max_turns=2)
    assert not batch.finished.all() and set(batch.score.tolist()) == {-1}
    batch, _ = collect(model, env=partial(Risky, lose=0.0, each_turn=1.0), tokens=200, max_turns=2)
    assert set(batch.score[~batch.finished].tolist()) == {2}


@pytest.mark.parametrize("offset", [0, -9])
def test_a_functions_verdict_on_the_text_stands(offset, model):
    batch, _ = collect(model, data=FEW_SUMS, reward=lambda completion_ids: [len(i) + offset for i in completion_ids])
    assert not batch.finished.all() and batch.score.tolist() == (batch.acted.sum(-1) + offset).tolist()


def test_cut_off_episodes_keep_their_order(model):
    batch, _ = collect(model, data=FEW_SUMS, reward=[fines, lambda completion_ids: [ids[0] for ids in completion_ids]])
    assert_cut_off_rank_last(batch)
    first_tokens = batch.tokens.gather(1, batch.prompt_length[:, None])[:, 0]
    assert len((batch.score - first_tokens)[~batch.finished].unique()) == 1


def test_an_environment_in_token_ids_is_treated_alike(model):
    class Loses(nanorl.Env):
        def reset(self):
            return [1]

        def ends_turn(self, action):
            return action[-1] % 8 == 0

        def step(self, action):
            return nanorl.Step(reward=-1.0, terminated=True)

    episodes = nanorl.play(
        nanorl.load(model).model, [[Loses() for _ in range(16)]], [0], nanorl.Sampling(max_new_tokens=4)
    )
    assert_cut_off_rank_last(nanorl.Rollouts.of(episodes, CPU))


@pytest.mark.parametrize(("choice", "cut_off"), [("lowest", {-1, -2}), ("earned", {0})])
def test_the_logs_and_sample_py_report_the_score_that_is_trained_on(choice, cut_off, model, tmp_path, capsys):
    settings = {"env": f"{ROOT}/tests/test_limits.py:Letters", "max_new_tokens": 4, "cut_off_reward": choice}
    out = train(
        model, tmp_path, reward=(), steps=1, eval_problems=20, prompts_per_step=16, save_all_rollouts=True, **settings
    )
    for split in ("train", "eval"):
        scores = {row["reward"] for row in samples(out) if row["split"] == split and not row["finished"]}
        assert scores and scores <= cut_off
    capsys.readouterr()
    assert main(["sample", *flags(model=model, eval_problems=20, json=True, **settings)]) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == metrics(out)[0]["eval/reward"]


@pytest.mark.integration
@pytest.mark.parametrize("game", GAMES)
def test_grpo_learns_every_game_and_never_learns_to_be_cut_off(game, model):
    policy = nanorl.load(model, device="cpu", dtype="float32")
    tokens = 12 if "turn" in game else 4
    hp = nanorl.Hyperparameters(prompts_per_step=8, group_size=8, max_new_tokens=tokens, mini_batches=1)
    source = nanorl.make_source(policy, hp=hp, algo="grpo", env=GAMES[game])
    trainer, episodes = nanorl.Trainer(BUILT_IN["grpo"], hp, policy.learner(2e-2)), []
    for _ in range(40):
        trainer.step(source.collect(trainer.sampling_model()))
        episodes += source.episodes
    last = episodes[-5 * 64 :]
    assert fmean(e.log["info"]["won"] for e in last) > 0.8 and fmean(e.finished for e in last) > 0.9
