"""A resume with a new learning rate or --eval-problems, and the card that tells what a run did."""

import json

import pytest
import torch

import nanorl
from nanorl import UserError
from nanorl.support.files import read_json
from tests.released.golden import STOPPED
from tests.support import metrics, resume, train, weights, write_rows

ROWS = [{"prompt": f"{number}=", "answer": "1"} for number in range(200)]
ODD_NAME = "a```b\r# <img src=x>.jsonl"


@pytest.fixture
def finished(model, tmp_path):
    return train(model, tmp_path / "run", data=write_rows(tmp_path / "rows.jsonl", ROWS), steps=1)


def card_of(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def test_a_new_learning_rate_is_used_recorded_and_kept_by_the_next_resume(finished):
    before = weights(finished)
    resume(finished, steps=2, lr=0)
    resume(finished, steps=3)
    torch.testing.assert_close(weights(finished), before, atol=0, rtol=0)
    assert [row["lr"] for row in metrics(finished)[1:]] == [1e-3, 0, 0]
    assert read_json(finished / "config.json")["changes"] == [{"after_step": 1, "setting": "lr", "from": 1e-3, "to": 0}]
    assert "--lr 0.001" in card_of(finished / "model") and "step 1: --resume --lr 0.0" in card_of(finished / "model")


def test_new_eval_problems_are_used_and_changed_data_is_still_refused(finished, tmp_path):
    resume(finished, steps=2, eval_problems=9)
    resume(finished, steps=3)
    assert [row["eval/problems"] for row in metrics(finished)] == [5, 5, 9, 9]
    write_rows(tmp_path / "rows.jsonl", ROWS[1:])
    with pytest.raises(UserError, match="the data has changed"):
        resume(finished, steps=4, eval_problems=3)
    assert [change["to"] for change in read_json(finished / "config.json")["changes"]] == [9]


@pytest.mark.parametrize(
    ("change", "said"),
    [({"lr": 0.5}, "Give more --steps"), ({"eval_problems": 9}, "sample.py"), ({"critic_lr": 0.5}, "has no critic")],
)
def test_a_change_that_would_do_nothing_is_refused_and_not_recorded(change, said, finished):
    before = read_json(finished / "config.json")["settings"]
    with pytest.raises(UserError, match=said):
        resume(finished, **change)
    assert read_json(finished / "config.json")["settings"] == before


def test_a_card_has_the_base_the_data_the_command_and_the_result_but_no_path_or_free_text(model, tmp_path):
    algo = tmp_path / "mine.py"
    algo.write_text(
        "from dataclasses import replace\nfrom nanorl.losses.grpo import GRPO\n"
        "ALGORITHM = replace(GRPO, settings={'key': '', 'size': 1})"
    )
    data = write_rows(tmp_path / ODD_NAME, ROWS)
    private = {"system_prompt": "SECRET", "prompt_template": "SECRET {prompt}", "set": {"key": "SECRET", "size": 3}}
    out = train(model, tmp_path / "run", data=data, algo=algo, steps=1, lora_rank=2, **private)
    card = card_of(out / "model")
    assert card.replace("transformers", "peft").split("<!--")[0] == card_of(out / "adapter").split("<!--")[0]
    for shown in ["\n    small\n", "--algo mine.py", "--reward rewards.py:odd_share", "--set size=3", "problems: 5"]:
        assert shown in card
    assert f"step 1\n      problems: 5\n      reward: {metrics(out)[-1]['eval/reward']:.6g}" in card
    assert "SECRET" not in card and "/" not in card and "base_model" not in card
    with_the_name = [line for line in card.splitlines() if "<img" in line or "```" in line]
    assert len(with_the_name) == 2 and all(line.startswith("    ") for line in with_the_name)


def test_a_card_names_a_base_on_the_hub_in_its_header(model, tmp_path, monkeypatch):
    monkeypatch.setattr("nanorl.pretrained.hub._download", lambda *_: model)
    out = train("someone/base@v2", tmp_path, data=STOPPED / "sums.csv", steps=0)
    assert f"\nbase_model: {json.dumps('someone/base')}\n---\n" in card_of(out / "model")
    assert "--model someone/base@v2" in card_of(out / "model")


def test_a_card_has_each_tasks_data_and_result(model, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    tasks = {"set": {"data": data, "weight": 2, "system_prompt": "SECRET"}, "sums": {"data": STOPPED / "sums.csv"}}
    card = card_of(train(model, tmp_path / "run", tasks=tasks, steps=0) / "model")
    assert "set, with the weight 2: --data rows.jsonl" in card and "tasks/sums/problems: " in card
    assert "SECRET" not in card and str(tmp_path) not in card


def test_a_card_that_the_user_has_edited_stays(finished, capsys):
    edited = card_of(finished / "model") + "\nMy notes.\n"
    (finished / "model" / "README.md").write_text(edited, encoding="utf-8")
    resume(finished, steps=2)
    assert card_of(finished / "model") == edited and "README.md is your own" in capsys.readouterr().err
    assert nanorl.load(finished, device="cpu").generate(["1="], max_new_tokens=1)
