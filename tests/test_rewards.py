"""A user's reward function: what it is given, and what happens when it goes wrong."""

import re
import sys
import threading

import pyarrow.parquet
import pytest
import tokenizers

from nanorl import UserError
from nanorl.storage import checkpoints
from nanorl.support.user_code import import_function
from nanorl.tasks.built_in_rewards import BUILT_IN
from nanorl.tasks.reward_arguments import ARGUMENTS
from tests.support import (
    CASES,
    QUICK,
    REWARDS,
    ROOT,
    flags,
    metrics,
    random_model,
    resume,
    run,
    samples,
    torchrun,
    train,
    train_without_curves,
    write_rows,
)


def reward_file(tmp_path, body):
    (tmp_path / "mine.py").write_text(body)
    return f"{tmp_path / 'mine.py'}:f"


@pytest.mark.parametrize("chat", [False, True])
def test_it_is_called_as_trl_would_call_it(chat, model, tmp_path):
    prompts = [[{"role": "user", "content": str(i)}] if chat else str(i) for i in range(10)]
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": p, "level": i} for i, p in enumerate(prompts)])
    text = "[0]['content']" if chat else ""
    reward = reward_file(
        tmp_path,
        "def f(prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra, **others):\n"
        f"    assert [int(p{text}) for p in prompts] == level and isinstance(completions[0]{text}, str)\n"
        "    log_metric('at', trainer_state.global_step)\n"
        "    log_extra('level', level)\n"
        "    return [len(ids) for ids in completion_ids]\n",
    )
    out = train(model, tmp_path / "run", data=data, reward=[reward + "@0.5", f"{REWARDS}:odd_share"])
    last = metrics(out)[-1]
    assert last["reward"] == pytest.approx(0.5 * last["length"] + last["rewards/odd_share"])
    assert last["logged/at"] == 2 and "level" in samples(out)[-1]["extras"] and "eval/accuracy" not in last


def test_none_means_that_a_reward_does_not_apply(model, tmp_path):
    reward = reward_file(tmp_path, "def f(completions):\n    return ([-1, None, -3] * 9)[: len(completions)]\n")
    last = metrics(train(model, tmp_path / "run", reward=reward))[-1]
    assert (last["reward"], last["unscored"]) == pytest.approx((-2, 1 / 3))
    assert last["advantage/max"] == pytest.approx(0.5**0.5, abs=1e-5)


@pytest.mark.parametrize(
    ("result", "said"),
    [
        ("[float('nan')] * n", r"the reward f returned nan for the prompt '\d+\+\d+='"),
        ("['1'] * n", "the reward f returned '1' for the prompt"),
        ("[1.0]", "the reward f must return a list of 12 values"),
        ("[c[0]['content'] for c in completions]", r"the reward f raised .*mine.py line 3.* as strings"),
    ],
)
def test_a_bad_result_names_the_function_and_the_row_and_progress_is_saved(result, said, model, tmp_path):
    body = f"    n = len(completions)\n    return {result} if trainer_state.global_step == 2 else list(range(n))\n"
    with pytest.raises(UserError, match=said):
        train(model, tmp_path / "run", reward=reward_file(tmp_path, "def f(completions, trainer_state):\n" + body))
    assert checkpoints.newest_whole(tmp_path / "run" / "checkpoints").name == "step-2"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("def f(completions, level): ...", "needs the argument 'level'"),
        ("def g(): ...", "has no function 'f'"),
        ("def f(:", "cannot import .* SyntaxError"),
    ],
)
def test_a_function_that_cannot_work_is_refused_before_the_model_loads(body, said, tmp_path):
    with pytest.raises(UserError, match=said):
        train(tmp_path / "no-such-model", tmp_path / "run", reward=reward_file(tmp_path, body))


def test_async_functions_share_one_loop_and_their_errors_name_their_line(model, tmp_path):
    body = (
        "import asyncio\nloops = set()\nasync def f(completions, trainer_state):\n"
        "    loops.add(asyncio.get_running_loop())\n    await asyncio.sleep(0)\n"
        "    return [len(loops) / (2 - trainer_state.global_step)] * len(completions)\n"
    )
    with pytest.raises(UserError, match=r"ZeroDivisionError.*mine.py line 6"):
        train(model, tmp_path / "run", reward=reward_file(tmp_path, body))
    assert [row["reward"] for row in metrics(tmp_path / "run")[1:]] == [0.5, 1]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_verls_compute_score_gets_its_four_arguments_and_its_other_keys_are_logged(kind, model, tmp_path):
    (tmp_path / "sibling_of_mine.py").write_text("BONUS = 10")
    body = (
        f"from sibling_of_mine import BONUS\n{kind} f(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    assert data_source == 'sample' and isinstance(solution_str, str) and extra_info['num_turns'] == 2\n"
        "    return {'score': BONUS + extra_info['index'], 'long': len(solution_str) > 999, 'truth': ground_truth}\n"
    )
    out = train(model, tmp_path / "run", data=ROOT / "data/layouts/verl.jsonl", reward=reward_file(tmp_path, body))
    assert all(row["extras"]["truth"] == row["gold"] and 10 <= row["reward"] < 20 for row in samples(out))
    assert metrics(out)[-1]["logged/long"] == 0 and "logged/truth" not in metrics(out)[-1]


def test_a_module_is_found_by_name_and_a_column_can_take_an_arguments_name(model, tmp_path, monkeypatch):
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package" / "scores.py").write_text("def f(level):\n    return level\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    settings = {"data": ROOT / "data/layouts/verl.jsonl", "reward": "my_package.scores:f@2"}
    for given, said in [((), "--reward-arg level=COLUMN"), ("level=rank", "no row has rank"), ("level", "NAME=VALUE")]:
        with pytest.raises(UserError, match=said):
            train(model, tmp_path / "run", reward_arg=given, **settings)
    out = resume(train(model, tmp_path / "run", reward_arg="level=extra_info.index", **settings), steps=4)
    assert {row["reward"] for row in samples(out)} <= set(range(0, 20, 2)) and metrics(out)[-1]["reward"] > 0


def test_a_column_called_gold_reaches_the_function(model, tmp_path, capsys):
    reward = f"{CASES}/rewards/gold_reward.py:matches_gold"
    train(model, tmp_path, data=CASES / "data/gold_column.jsonl", reward=reward, dry_run=True)
    said = capsys.readouterr()
    assert "reward matches_gold gives 1.0" in said.out and "gets the data's column gold" in said.err


def test_a_column_wins_over_every_argument_of_ours_but_not_in_our_own_rewards(model, tmp_path):
    seen = {}

    def mine(transcript, **others):
        seen.update(others, transcript=transcript)
        return [0.0] * len(transcript)

    def verls(solution_str, ground_truth, extra_info):
        return float(solution_str != "mine" and ground_truth == "7" and extra_info["num_turns"] == 2)

    rows = [{"prompt": str(i), "answer": "7"} | dict.fromkeys(ARGUMENTS, "mine") for i in range(10)]
    out = train(model, tmp_path, data=rows, reward=[mine, verls, "answer", "length"], steps=1)
    assert {name: set(seen[name]) for name in ARGUMENTS} == {name: {"mine"} for name in ARGUMENTS}
    last = metrics(out)[-1]
    assert last["rewards/verls"] == 1 and last["rewards/length"] == pytest.approx(-last["length"] / 12)


def test_a_column_never_takes_away_a_functions_only_view_of_the_answer(model, tmp_path, capsys):
    def differs(completions, theirs):
        return [float(ours != "stored" == column) for ours, column in zip(completions, theirs, strict=True)]

    rows = [{"prompt": str(i), "completions": "stored"} for i in range(10)]
    out = train(model, tmp_path, data=rows, reward=differs, reward_arg="theirs=completions", steps=1)
    assert metrics(out)[-1]["reward"] == 1 and "not the data's column" in capsys.readouterr().err


def test_a_reward_that_sorts_its_completions_does_not_confuse_the_next(model, tmp_path):
    file = CASES / "rewards/misbehaving.py"
    both = train(model, tmp_path / "a", reward=[f"{file}:sorts", f"{file}:plain"])
    alone = train(model, tmp_path / "b", reward=f"{file}:plain")
    assert [row["reward"] for row in samples(both)] == [row["reward"] for row in samples(alone)]


def test_every_row_of_every_call_is_a_fresh_copy_and_a_cell_that_cannot_be_copied_arrives(model, tmp_path):
    lock = threading.Lock()

    def vandal(prompts, completion_ids, tests, tags, held, trainer_state):
        assert trainer_state.max_steps == 3
        trainer_state.max_steps = 0
        for prompt, ids, cases, names, cell in zip(prompts, completion_ids, tests, tags, held, strict=True):
            assert prompt[0].pop("content") and ids and cases[0].pop("in") == [1] and names.pop() and cell[0] is lock
            ids.clear()
        return [0.0] * len(prompts)

    def verls(solution_str, extra_info):
        return extra_info["points"].pop()

    columns = {"tests": [{"in": [1]}], "tags": {"a"}, "held": [lock], "extra_info": {"points": [2]}}
    rows = [{"prompt": [{"role": "user", "content": str(i)}]} | columns for i in range(10)]
    assert metrics(train(model, tmp_path, data=rows, reward=[vandal, vandal, verls]))[-1]["reward"] == 2


def test_a_reward_for_messages_on_text_data_is_told_the_flag_and_runs_with_it(model, tmp_path):
    settings = {"data": CASES / "data/questions.jsonl", "reward": f"{CASES}/rewards/chat_reward.py:has_digit"}
    with pytest.raises(UserError, match="give --reward-input messages"):
        train(model, tmp_path, **settings)
    rows = samples(resume(tmp_path, reward_input="messages"))
    assert [row["reward"] for row in rows] == [any(c.isdigit() for c in row["completion"]) for row in rows]


def test_a_reward_for_text_on_chat_data_is_told_the_flag_and_runs_with_it(model, tmp_path):
    def f(prompts, completions):
        return [int(prompt) + len(text.lower()) * 0 for prompt, text in zip(prompts, completions, strict=True)]

    rows = [[{"role": "system", "content": "Hi."}, {"role": "user", "content": str(i)}] for i in range(10)]
    with pytest.raises(UserError, match="give --reward-input text"):
        train(model, tmp_path / "a", data=rows, reward=f)
    out = train(model, tmp_path / "b", data=rows, reward=f, reward_input="text")
    assert all(row["reward"] == int(row["prompt"][1]["content"]) for row in samples(out))


def test_verls_batched_shape_runs(model, tmp_path):
    rows = [{"prompt": f"{i}?", "answer": "\ufffd"} for i in range(10)]  # a random model often writes that
    out = train(model, tmp_path, data=rows, reward=f"{CASES}/rewards/batch_reward.py:score_all")
    scores = [row["reward"] for row in samples(out)]
    assert scores == ["\ufffd" in row["completion"] for row in samples(out)] and set(scores) == {0, 1}


def test_the_built_in_rewards():
    texts = [r"\boxed{1}", "Answer: no", "1", r"\boxed{1} \boxed{2}", "Answer:", "#### 1"]
    assert BUILT_IN["format"](texts, [True] * 5 + [False]) == [1, 1, 0, 0, 0, 0]
    assert BUILT_IN["length"]([[7] * 2, [7] * 8], 8) == [-0.25, -1]
    assert BUILT_IN["repetition"](["", "a b c d", "a b a b a b"]) == [0, 0, -0.5]


def test_the_worked_example_logs_its_four_rewards(model, tmp_path):
    quick = {name: value for name, value in QUICK.items() if name != "reward"}
    out = train_without_curves(recipe=ROOT / "examples" / "passages.toml", model=model, out=tmp_path, **quick)
    names = {"answer", "citation", "format", "repetition"}
    assert {f"{kind}rewards/{name}" for name in names for kind in ("", "eval/")} <= metrics(out)[-1].keys()
    assert re.fullmatch(r"\[1\] .*\n\[2\] .*\n\nQuestion: .*", samples(out)[0]["prompt"])
    citation = import_function(str(ROOT / "examples" / "passages.py"), "citation")
    assert citation(["[2]", "[1] [2]", "[1]", ""], [2] * 4) == [1, 0, 0, 0]


def test_unreadable_and_missing_gold_answers_are_reported_at_load(model, tmp_path, capsys):
    rows = [{"prompt": str(i), "answer": answer} for i, answer in enumerate(["3,5", None, *"12345678"])]
    train(model, tmp_path / "run", data=write_rows(tmp_path / "a.jsonl", rows), reward=(), dry_run=True)
    said = capsys.readouterr().err
    assert (
        "is not one, so it is compared as text. See a.jsonl line 1" in said
        and "1 of 10 rows, the gold answer is missing or a list" in said
    )


@pytest.mark.integration
def test_trls_own_rewards_train_on_verls_parquet_on_two_ranks(public_data, tmp_path):
    """A model that often writes what they pay for: many tokens of its vocabulary are whole answers."""
    rewards = pytest.importorskip("trl.rewards")
    model = random_model(tmp_path / "model", vocab_size=400, eos_token_id=[256, *range(360, 400)])
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens([f"{'<think>a</think>' * (n % 2)}\\boxed{{{n % 5 + 1}}}{' ' * (n // 5)}" for n in range(100)])
    tokenizer.save(str(model / "tokenizer.json"))
    table = pyarrow.parquet.read_table(public_data / "layouts" / "verl_gsm8k_test.parquet")
    small = [row["ground_truth"] in list("12345") for row in table["reward_model"].to_pylist()]
    pyarrow.parquet.write_table(table.filter(small), tmp_path / "small.parquet")

    specs = ["trl.rewards:accuracy_reward", "trl.rewards:think_format_reward"]
    settings = {"reward": specs, "reward_arg": "solution=reward_model.ground_truth", "steps": 2, "max_new_tokens": 2}
    settings |= {"data": tmp_path / "small.parquet", "eval_samples": 8, "max_prompt_tokens": 1000, "group_size": 8}
    run(*torchrun(2), "train.py", *flags(**QUICK | settings, model=model, out=tmp_path / "run"))
    rows = samples(tmp_path / "run")
    completions = [[{"role": "assistant", "content": row["completion"]}] for row in rows]
    for function in (rewards.accuracy_reward, rewards.think_format_reward):
        direct = function(completions=completions, solution=[row["gold"] for row in rows])
        assert [row["rewards"][function.__name__] for row in rows] == direct and set(direct) == {0, 1}
    assert metrics(tmp_path / "run")[-1]["grad_norm"] > 0
