"""The headline is the user's measure. Our answer check leads only where it is one of the rewards."""

import json

import pytest

from nanorl.report.findings import findings
from nanorl.report.headline import NOT_A_REWARD, check_is_a_reward
from nanorl.report.logs import Log
from nanorl.run.cli import main
from tests.support import flags, metrics, random_model, train, write_rows

SCORER = "def answer(completions):\n    return [float('+' in text) for text in completions]\n"
ROWS = [{"prompt": f"{n}. make 9 from 1, 2 and 6", "answer": "2 + 6 + 1", "completion": "9"} for n in range(20)]


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """A model that always echoes the target. That equals the gold answer, and solves nothing."""
    folder = tmp_path_factory.mktemp("echo")
    blank = random_model(folder / "blank", eos_token_id=256)
    return train(blank, folder / "run", algo="sft", data=ROWS, reward=(), steps=30, lr=0.1) / "model"


@pytest.fixture
def puzzle(echo, tmp_path):
    (tmp_path / "scorer.py").write_text(SCORER, encoding="utf-8")
    data, reward = write_rows(tmp_path / "puzzles.jsonl", ROWS), f"{tmp_path / 'scorer.py'}:answer"
    return {"model": echo, "data": data, "reward": reward, "max_new_tokens": 200}


@pytest.mark.parametrize("algo", ["grpo", "sft"])
def test_training_and_its_report_lead_with_the_users_reward(algo, puzzle, tmp_path, capsys):
    out = train(out=tmp_path / "run", algo=algo, quiet=False, **puzzle)
    assert (metrics(out)[-1]["eval/accuracy"], metrics(out)[-1]["eval/reward"]) == (1, 0)
    said = capsys.readouterr()
    assert "step 3, held out: reward 0.000, " in said.out and f"{NOT_A_REWARD} 100.0%" in said.out
    assert "-> '9'  (reward 0)" in said.out and "accuracy" not in said.out
    assert ("4 with a reward of 0" in said.err) == (algo == "grpo")

    (tmp_path / "scorer.py").unlink()
    assert main(["report", str(out), "--out", str(tmp_path / "curves.svg")]) == 0
    report = capsys.readouterr().out
    assert "eval/reward" in report and NOT_A_REWARD in report and "accuracy" not in report
    figure = (tmp_path / "curves.svg").read_text(encoding="utf-8")
    assert "<!-- reward -->" in figure and "not your reward" in figure and "evaluation accuracy" not in figure


def test_sample_py_leads_with_the_users_reward_or_with_the_check_if_that_is_one(puzzle, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["sample", *flags(**puzzle, samples=2, eval_problems=4)]
    assert main(words) == 0
    first, best, *others = capsys.readouterr().out.splitlines()
    assert first.startswith("4 problems with 2 samples each: reward 0.000") and best.startswith("best@1 0.000")
    assert len(others) == 3 and all(line.startswith(NOT_A_REWARD) for line in others)
    assert main([*words, "--json"]) == 0
    said = capsys.readouterr()
    assert json.loads(said.out)["accuracy"] == 1 and NOT_A_REWARD in said.err
    assert main([*words, "--reward", "answer@0.5"]) == 0
    assert "each: accuracy 100.0% (95%: 51.0% to 100.0%)" in capsys.readouterr().out


def test_only_the_built_in_names_make_the_check_a_reward():
    for specs in ([], ["answer"], ["format", "retool@0.5"]):
        assert check_is_a_reward(specs)
    for spec in (
        "mine.py:answer",
        "answer@0",
        "format",
        "/gone/answer@2",
        "<function answer from Python>@1.0",
        (len, 1),
    ):
        assert not check_is_a_reward([spec])


def kinds(rewards, row):
    log = Log("", [{"step": n} | row(n) for n in range(1, 21)], settings={"algo": "grpo", "reward": rewards})
    return {finding.kind: finding.level for finding in findings(log)}


def test_ties_count_as_success_only_by_our_own_answer_reward():
    def row(n):
        return {"reward": 1, "tied_groups": 1, "eval/accuracy": 1, "rewards/answer": 1}

    assert kinds([], row)["tied_groups"] == "fine"
    assert kinds(["mine.py:answer"], row)["tied_groups"] == "alarm"
    assert kinds(["mine.py:answer", "answer"], lambda n: row(n) | {"rewards/answer_2": 0})["tied_groups"] == "alarm"


def test_a_run_without_a_reward_is_told_of_overfitting_and_not_of_a_gamed_reward():
    rows = [{"step": n, "loss": 3 - n / 10, "eval/loss": 3 + n / 10, "eval/loss/se": 0.02} for n in range(1, 21)]
    (alarm,) = (finding for finding in findings(Log("", rows, settings={"algo": "sft"})) if finding.level == "alarm")
    assert "overfitting" in alarm.advice and "reward" not in alarm.advice


def test_a_falling_check_is_an_alarm_only_if_it_is_a_reward_and_has_enough_problems():
    def row(n, problems=100):
        held_out = {"problems": problems, "accuracy": 1 - n / 20, "accuracy/se": 0.02, "reward": n, "reward/se": 0.02}
        return {"reward": n} | {f"eval/{name}": value for name, value in held_out.items()}

    assert "not_generalising" in kinds(["answer", "mine.py:f"], row)
    assert "not_generalising" not in kinds(["mine.py:f"], row)
    assert "not_generalising" not in kinds(["answer", "mine.py:f"], lambda n: row(n, problems=9))


def test_a_small_reward_with_a_large_weight_is_not_stuck():
    def row(n):
        return {"reward": 1, "reward/std": 1, "rewards/a": n, "rewards/b": 0.5 + n % 2 / 1e4, "rewards/b/std": 0.01}

    assert "reward_stuck" in kinds(["mine.py:a", "mine.py:b"], row)
    assert "reward_stuck" not in kinds(["mine.py:a", "mine.py:b@50"], row)
