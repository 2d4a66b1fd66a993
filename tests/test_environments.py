"""Environments that users write, with Gymnasium's interface."""

import asyncio
import json
import os
import random
import re
import signal
import sqlite3
import sys
import threading
import time
from functools import partial
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch

import nanorl
from nanorl import UserError
from nanorl.collect import TRAINING_SEEDS
from nanorl.run.cli import main
from nanorl.tasks.guess import NUMBERS, Guess, random_play
from tests.cases.board_in_info import Lamps
from tests.games import Parity
from tests.hanging import signal_once_it_hangs
from tests.support import (
    QUICK,
    RL_ALGORITHMS,
    ROOT,
    SMOLLM,
    assert_identical_runs,
    assert_same_run_up_to_rounding,
    flags,
    metrics,
    resume,
    run,
    samples,
    torchrun,
    train,
    write_rows,
)

GAMES = ROOT / "tests" / "games.py"
PLAY = {name: value for name, value in QUICK.items() if name != "reward"} | {"max_new_tokens": 80}


def play(model, out, env=Parity, **settings):
    return train(model, out, **PLAY | {"env": env, "reward": ()} | settings)


def collect(model, env, data=None, reward=(), groups=4, **settings):
    """One batch, its episodes, and the policy."""
    policy = nanorl.load(model, device="cpu", dtype="float32")
    hp = nanorl.Hyperparameters(prompts_per_step=groups, group_size=4, max_new_tokens=settings.pop("tokens", 80))
    source = nanorl.make_source(policy, data, reward, hp, algo="grpo", env=env, **settings)
    return source.collect(policy.model), source.episodes, policy


@pytest.mark.parametrize("algo", [*RL_ALGORITHMS, "rejection"])
def test_every_algorithm_trains_and_resumes_exactly(algo, model, tmp_path, monkeypatch):
    # That holds for quick steps. A busy machine could make these look slow, and so change the rounding.
    monkeypatch.setattr("nanorl.tasks.hosting.Maker.is_slow", False)
    settings = {"env": f"{GAMES}:Parity", "algo": algo, "eval_every": 1}
    whole = play(model, tmp_path / "whole", **settings)
    assert_identical_runs(resume(play(model, tmp_path / "cut", **settings, steps=1), steps=3), whole)
    assert all(row["grad_norm"] > 0 for row in metrics(whole)[1:])


@pytest.mark.integration
def test_ranks_change_only_rounding_and_one_ranks_error_is_everyones(model, tmp_path):
    settings = PLAY | {"model": model, "env": f"{GAMES}:Parity", "adam_eps": 1e-5}
    run(*torchrun(2), "train.py", *flags(**settings, out=tmp_path / "two"))
    assert_same_run_up_to_rounding(tmp_path / "two", play(out=tmp_path / "one", **settings))
    failing = settings | {"env": f"{GAMES}:FailsOnRankOne", "out": tmp_path / "failed"}
    said = run(*torchrun(2), "train.py", *flags(**failing), status=1).stderr
    assert len(re.findall(r"FailsOnRankOne, with the seed \d+: step raised KeyError", said)) == 1


def test_each_reward_lands_on_its_turns_last_token_and_a_functions_on_the_last_of_all(model):
    batch, episodes, policy = collect(model, Parity, reward=(lambda completions: [1.0] * len(completions), 5))
    reward = nanorl.with_advantages(nanorl.losses.reinforce.REINFORCE, batch, nanorl.Hyperparameters()).reward
    for row, episode in enumerate(episodes):
        is_stop = torch.isin(batch.tokens[row], torch.tensor(policy.tokenizer.stop_ids)) & batch.acted[row]
        expected = torch.zeros_like(reward[row])
        expected[is_stop] = torch.tensor([turn["reward"] for turn in episode.log["turns"]])
        expected[batch.acted[row].nonzero().max()] += 5
        torch.testing.assert_close(reward[row], expected)
        assert episode.reward == pytest.approx(5 + 0.3 * episode.log["info"]["hits"] - 0.1 * len(episode.log["turns"]))
    assert min(len(episode.log["turns"]) for episode in episodes) >= 2
    torch.testing.assert_close(nanorl.token_logprobs(policy.model, batch)[0], batch.sampler_logp, atol=1e-4, rtol=0)


def test_equal_scores_stay_tied_wherever_their_rewards_lie(model):
    class Costly(Parity):
        def reset(self, seed):
            self.costs = random.sample([0.1, 0.7, -0.3, 1e-3, 3.3], 5)
            return "Go:", {}

        def step(self, action):
            return "x" * len(action), self.costs.pop(len(action) % len(self.costs)), not self.costs, False, {}

    batch, *_ = collect(model, Costly, tokens=400, groups=16)
    assert batch.finished.all()
    assert not nanorl.with_advantages(nanorl.losses.grpo.GRPO, batch, nanorl.Hyperparameters()).advantage.any()


def test_a_group_shares_its_seed_and_evaluation_has_seeds_of_its_own(model, tmp_path):
    made = []

    def make():
        made.append(Parity())
        return made[-1]

    out = play(model, tmp_path, make, algo="remax")
    trained = [env.seed for env in made if env.seed in TRAINING_SEEDS]
    assert [trained.count(seed) for seed in set(trained)] == [3 + 1] * 12  # a group, and its greedy baseline
    assert {env.seed for env in made} - set(trained) == set(range(5))
    assert [row["seed"] for row in samples(out) if row["split"] == "eval"] == 2 * [*range(5)]
    last = metrics(out)[-1]
    assert last["eval/problems"] == 5 and last["reward"] == last["rewards/environment"]
    assert last["reward"] == pytest.approx(0.3 * last["env/hits"] - 0.1 * last["turns"])
    assert 2 <= last["eval/env/planned"] <= 4 and not [name for name in last if "note" in name or "accuracy" in name]
    assert nanorl.report.logs.read(out).not_understood() == []


def test_rows_go_to_reset_whole_and_may_share_a_prompt(model, tmp_path):
    seen = []

    class Greedy(Parity):
        def reset(self, *, seed, options):
            seen.append(dict(options))
            result = super().reset(seed, options)
            options.clear()
            return result

    rows = [{"prompt": "the same", "turns": 1 + number % 2, "input": [[number]], "answer": 1} for number in range(30)]
    out = play(model, tmp_path / "run", Greedy, data=write_rows(tmp_path / "rows.jsonl", rows), steps=6)
    assert all(row in rows for row in seen) and metrics(out)[0]["eval/problems"] == 3
    held_out = seen[1:4]
    assert not [row for row in seen[4:-3] if row in held_out] and "eval/accuracy" not in metrics(out)[0]


@pytest.mark.parametrize(
    ("ending", "limit", "turns", "finished"),
    [((True, False), {}, 12, True), ((True, True), {}, 12, True), ((False, True), {}, 12, False)]
    + [((True, False), {"max_turns": 2}, 2, False), ((True, False), {"max_turns": 12}, 12, True)],
)
def test_only_a_terminated_episode_is_finished(ending, limit, turns, finished, model):
    class Long:
        def reset(self, seed):
            self.turn = 0
            return "Go:", {}

        def step(self, action):
            self.turn += 1
            return "", 1, *(ending if self.turn == 12 else (False, False)), {}

    batch, episodes, _ = collect(model, Long, tokens=400, **limit)
    assert {(len(episode.log["turns"]), episode.reward, episode.finished) for episode in episodes} == {
        (turns, turns, finished)
    }
    assert batch.acted.sum(-1).tolist() == (batch.length - batch.prompt_length).tolist()


def test_the_model_reads_what_a_game_of_gem_keeps_in_its_info(model):
    _, episodes, policy = collect(model, Lamps)
    for episode in episodes:
        rules, info = Lamps().reset(episode.log["seed"])
        assert episode.prompt == policy.tokenizer.encode(f"{rules}\n{info['suffix']}")

    class Later(Parity):
        def reset(self, seed):
            return [{"role": "user", "content": "Go:"}], super().reset(seed)[1] | {"suffix": "board"}

        def step(self, action):  # as if a wrapper had added the prefix already
            return "<moved", *super().step(action)[1:4], {"prefix": "<", "suffix": "board"}

    _, (episode, *_), _ = collect(model, Later, tokens=200)
    assert episode.log["prompt"] == [{"role": "user", "content": "Go:\nboard"}]
    told, reply = [episode.completion[i] for i in sorted(episode.told)], policy.tokenizer.encode("<\nmoved\nboard")
    assert told[: len(reply)] == reply


def test_the_global_generators_are_seeded_for_a_group_and_then_left_as_the_caller_had_them(model):
    def draws():
        return {"python": random.random(), "numpy": np.random.rand(), "torch": float(torch.rand(()))}

    class Secret(Parity):
        def reset(self, seed):
            return super().reset(seed)[0], draws()

    policy = nanorl.load(model)
    source = nanorl.make_source(policy, hp=nanorl.Hyperparameters(prompts_per_step=2), algo="grpo", env=Secret)
    after = []
    for collects in (False, True):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        if collects:
            source.collect(policy.model)
        after.append(draws())
    assert after[0] == after[1]
    for name in after[0]:
        secrets = {(episode.group, episode.log["info"][name]) for episode in source.episodes}
        assert len(secrets) == len({secret for _, secret in secrets}) == 2


def test_a_huge_number_in_info_and_half_a_surrogate_pair_do_no_harm(model, tmp_path):
    class Odd(Parity):
        def reset(self, seed):
            return "caf" + os.fsdecode(b"\xe9"), super().reset(seed)[1] | {"state": 10**400, "large": 1e308}

    out = play(model, tmp_path, Odd, steps=1)
    assert metrics(out)[-1]["grad_norm"] > 0 and {row["prompt"] for row in samples(out)} == {"caf?"}


def test_the_environments_reward_has_a_weight_and_distillation_can_do_without_it(model, tmp_path):
    whole, half = (collect(model, Parity, reward=reward)[0] for reward in ((), "environment@0.5"))
    torch.testing.assert_close((half.score, half.turn_reward), (whole.score / 2, whole.turn_reward / 2))
    last = metrics(play(model, tmp_path, algo="distill", teacher=model, reward="environment@0", steps=1))[-1]
    assert abs(last["advantage/min"]) < 1e-4 > abs(last["advantage/max"]) and "eval/reward" not in last
    with pytest.raises(UserError, match="leaves no reward"):
        collect(model, Parity, reward="environment@0")
    with pytest.raises(UserError, match="needs --env"):
        collect(model, None, ["hi"], reward="environment")


def test_an_episode_that_is_cut_off_in_its_first_turn_has_earned_zero(model):
    _, episodes, _ = collect(model, Parity, tokens=1, cut_off_reward="earned")
    assert {episode.reward for episode in episodes if not episode.log["turns"]} == {0.0}


def test_reward_functions_see_the_real_prompt_the_messages_and_the_objects(model):
    def check(prompts, completions, turns, environments):
        for prompt, messages, count, env in zip(prompts, completions, turns, environments, strict=True):
            assert prompt == [{"role": "user", "content": "Go:"}] and env.turns_left == 0
            assert [message["role"] for message in messages] == (["assistant", "user"] * count)[:-1]
        return turns

    _, episodes, _ = collect(model, Parity, reward=check, reward_input="messages", tokens=200)
    assert all(episode.log["rewards"]["check"] == len(episode.log["turns"]) for episode in episodes)


def test_a_reward_that_needs_environments_is_refused_without_any(model):
    def final_state(completions, environments):
        return [0.0] * len(completions)

    with pytest.raises(UserError, match="final_state needs environments. Give --env"):
        nanorl.make_source(nanorl.load(model), ["hi"], final_state, algo="grpo")


def test_a_real_gymnasium_env_runs_unedited_in_its_wrappers(model, tmp_path):
    class Echo(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Text(100, min_length=0)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return f"Say{self.np_random.integers(100)}", {}

        def step(self, action):
            return "again", np.float32(len(action)), np.False_, False, {"length": np.int64(len(action))}

    out = play(model, tmp_path, lambda: gymnasium.wrappers.TimeLimit(Echo(), max_episode_steps=2))
    assert {(len(row["turns"]), row["finished"]) for row in samples(out)} == {(2, False)}
    assert metrics(out)[-1]["env/length"] > 0 and len({row["prompt"] for row in samples(out)}) > 3


def test_resets_take_turns_and_an_episode_stays_in_one_thread(model):
    class Public(Parity):
        def reset(self, seed):
            random.seed(seed)
            time.sleep(0.002)
            self.database = sqlite3.connect(":memory:")  # it refuses any other thread
            return f"{random.random()} {np.random.rand()}", super().reset(seed)[1]

        def step(self, action):
            self.database.execute("select 1")
            return super().step(action)

    _, episodes, _ = collect(model, Public)
    assert all(
        episode.log["prompt"].startswith(str(random.Random(episode.log["seed"]).random())) for episode in episodes
    )


@pytest.mark.parametrize("is_async", [False, True])
def test_slow_steps_overlap(is_async, model):
    """After two slow steps, each of the other 62 only returns once all of them have begun."""
    begun, all_have_begun = [], threading.Event()

    def may_return():
        return len(begun) <= 2 or all_have_begun.is_set()

    class Slow(Parity):
        def begin(self):
            begun.append(self)
            if len(begun) == 64:
                all_have_begun.set()

        def step(self, action):
            self.begin()
            time.sleep(0.3)
            assert may_return() or all_have_begun.wait(30)
            return "", 1.0, True, False, {}

    class Async(Slow):
        async def step(self, action):
            self.begin()
            await asyncio.sleep(0.3)
            while not may_return():
                await asyncio.sleep(0.05)
            return "", 1.0, True, False, {}

    batch, *_ = collect(model, Async if is_async else Slow, groups=16, tokens=200, env_seconds=30)
    assert batch.score.tolist() == [1.0] * 64


def failing(method, failure):
    """A class that fails in one episode of the third training step, and the list of its objects."""
    made = []

    class Broken(Parity):
        closed = 0

        def __init__(self):
            made.append(self)
            self.fails = len(made) == 1 + 5 + 2 * 12 + 7  # after the trial, the evaluation and two steps

        def reset(self, seed):
            result = super().reset(seed)
            return failure() if self.fails and method == "reset" else result

        def step(self, action):
            return failure() if self.fails and method == "step" else super().step(action)

        def close(self):
            self.closed += 1

    return Broken, made


@pytest.mark.parametrize(
    ("method", "failure", "said"),
    [
        ("step", lambda: 1 / 0, r"step raised ZeroDivisionError.*test_environments.py line"),
        ("step", sys.exit, "step raised SystemExit"),
        ("step", partial(time.sleep, 20), "step did not return within 2 seconds"),
        ("step", lambda: ("a", 1.0, True, {}), r"must return \(observation, reward, terminated, truncated, info\)"),
        ("step", lambda: ("a", float("nan"), True, False, {}), "a finite number, and not nan"),
        ("step", lambda: ("a", 1e20, True, False, {}), r"not 1e\+20. Stay within"),
        ("step", lambda: ("a", "1", True, False, {}), "a finite number"),
        ("step", lambda: ("a", True, 0.5, False, {}), "true or false"),
        ("step", lambda: (7, 0.0, False, False, {}), "must be text, and not 7"),
        ("reset", lambda: "Go:", r"must return \(observation, info\)"),
        ("reset", lambda: ("", {}), "must be some text"),
        ("reset", lambda: ("Stop:", {}), "need the same prompt"),
    ],
)
def test_a_failure_saves_the_run_names_the_seed_and_closes_every_environment(method, failure, said, model, tmp_path):
    env, made = failing(method, failure)
    with pytest.raises(UserError, match=said) as raised:
        play(model, tmp_path, env, steps=9, env_seconds=2)
    (broken,) = [each for each in made if each.fails]
    assert f"Broken, with the seed {broken.seed}" in str(raised.value) and "saved as of step 2" in str(raised.value)
    assert [each.closed for each in made] == [1] * len(made)


def test_rewards_see_open_environments_and_then_all_close_at_once(model):
    all_are_closing = threading.Barrier(16)
    closed = []

    class Shared(Parity):
        def close(self):
            if self.seed in TRAINING_SEEDS:
                all_are_closing.wait(20)
                closed.append(self)

    def is_closed(environments):
        return [env in closed for env in environments]

    _, episodes, _ = collect(model, Shared, reward=is_closed)
    assert len(closed) == 16 and {episode.log["rewards"]["is_closed"] for episode in episodes} == {0}


def test_one_object_for_all_episodes_is_refused_and_a_reset_without_a_seed_gets_a_warning(model, capsys):
    only = Parity()
    with pytest.raises(UserError, match="another episode has the same object"):
        collect(model, lambda: only)

    class Unseeded(Parity):
        def reset(self):
            return super().reset(0)

    collect(model, Unseeded)
    assert capsys.readouterr().err.count("takes no seed") == 1


def test_only_episodes_that_ran_out_of_tokens_are_blamed_on_that_limit(model, tmp_path, capsys):
    out = play(model, tmp_path / "turns", max_turns=1, steps=8)
    assert (metrics(out)[-1]["truncated"], metrics(out)[-1]["out_of_tokens"]) == (1, 0)
    assert "--max-new-tokens" not in capsys.readouterr().err
    play(model, tmp_path / "tokens", max_new_tokens=2, steps=8)
    assert "--max-new-tokens" in capsys.readouterr().err


def test_sample_py_keeps_its_output_and_its_folder(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["sample", *flags(model=model, env=f"{GAMES}:Careless", eval_problems=2, out="a.jsonl")]) == 0
    assert "2 problems" in capsys.readouterr().out and len((tmp_path / "a.jsonl").read_text().splitlines()) == 2


def test_a_close_that_fails_is_one_warning(model, capsys):
    class Sticky(Parity):
        def close(self):
            raise OSError("stuck")

    collect(model, Sticky)
    assert capsys.readouterr().err.count("close raised OSError: stuck") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it needs signals between processes")
@pytest.mark.integration
def test_a_signal_saves_a_run_whose_environment_hangs(model, tmp_path):
    command = [sys.executable, "train.py", *flags(**PLAY, model=model, env=f"{GAMES}:Hangs", out=tmp_path)]
    status, said = signal_once_it_hangs(command, signal.SIGTERM)
    assert status == 143 and re.search(r"in the environment Hangs, with the seed \d+(.|\n)*saved as of step 1", said)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"env": Parity()}, "the class, not an instance"),
        ({"env": "games.py"}, "expected file.py:name"),
        ({"env": dict}, "needs the methods reset and step"),
        ({"env": Guess, "data": [{"a": 1}, {"a": 2}]}, "as `options`, which it does not take"),
        ({"env": Parity, "max_new_tokens": 4095}, "the prompt has 3 tokens.* does not fit"),
        ({"env": Parity, "algo": "sft"}, "an algorithm that samples"),
        ({"env": Parity, "tools": "calculator"}, "not both"),
        ({"env": Parity, "task": "sorting"}, "leave out --task"),
        ({"env": Parity, "eval_data": [{"turns": 1}]}, "--eval-data needs --data"),
    ],
)
def test_a_mistake_shows_before_any_training(settings, said, model):
    with pytest.raises(UserError, match=said):
        nanorl.train(nanorl.Config(model=model, dry_run=True, **settings))


def test_a_chat_model_plays_through_its_template():
    _, episodes, policy = collect(SMOLLM, "guess", groups=1, tokens=150, max_turns=2)
    played = [episode for episode in episodes if len(episode.log["turns"]) == 2]
    assert played
    for episode in played:
        first, second = episode.log["turns"]
        chat = zip(
            ["user", "assistant"] * 2,
            [episode.log["prompt"], first["action"], first["observation"], second["action"]],
            strict=True,
        )
        rendered = policy.tokenizer.encode_chat([{"role": role, "content": text} for role, text in chat], False)
        tokens = episode.prompt + episode.completion
        assert policy.tokenizer.decode(tokens, special=True) == policy.tokenizer.decode(rendered, special=True).strip()


def test_sampled_tokens_are_never_encoded_again(model):
    """A random model writes broken UTF-8, which no round trip through text survives."""
    batch, episodes, policy = collect(model, Parity)
    actions = [turn["action"] for episode in episodes for turn in episode.log["turns"]]
    assert any("\ufffd" in action for action in actions)
    assert (batch.sampler_logp[batch.acted] < 0).all()
    torch.testing.assert_close(nanorl.token_logprobs(policy.model, batch)[0], batch.sampler_logp, atol=1e-4, rtol=0)


def test_binary_search_always_wins_and_the_random_player_in_about_55_games_of_100():
    secrets, wins = set(), 0
    for seed in range(10_000):
        game, possible, reward, is_over = Guess(), list(NUMBERS), 0.0, False
        game.reset(seed)
        while not is_over:
            guess = possible[len(possible) // 2]
            reply, reward, is_over, _, _ = game.step(f"I say {guess}.")
            possible = [number for number in possible if (number > guess) == (reply == "higher") and number != guess]
        assert reward == 1
        secrets.add(game.secret)
        wins += random_play(seed)[-1] == str(game.secret)
    assert secrets == set(NUMBERS) and 0.53 < wins / 10_000 < 0.57


def test_guess_runs_offline_and_sample_py_prints_its_turns(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch("nanorl.report.curves.draw"):
        assert main(["train", *flags(task="guess", steps=1, start_steps=80, eval_problems=4, out="run")]) == 0
    capsys.readouterr()
    assert main(["sample", *flags(model="run", task="guess", eval_problems=2, temperature=0)]) == 0
    said = capsys.readouterr().out
    assert len(re.findall(r"seed \d\n  environment: I have a number.*\n  model: +\d\d\n  environment: ", said)) == 2
    assert main(["sample", *flags(model="run", env=f"{GAMES}:Parity", json=True)]) == 0
    assert json.loads(capsys.readouterr().out)["problems"] == 100


def test_a_dry_run_plays_one_turn(model, capsys):
    assert main(["train", *flags(model=model, env=f"{GAMES}:Parity", dry_run=True)]) == 0
    assert re.search(r"3 tokens:\nGo:\n.*the model reads:\n(yes|no)\nreward environment gives", capsys.readouterr().out)
