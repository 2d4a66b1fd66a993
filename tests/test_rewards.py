"""A user's reward function: what it is given, and what happens when it goes wrong."""

import pytest

from nanorl import UserError
from nanorl.run import checkpoints
from tests.support import REWARDS, metrics, samples, train, write_rows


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
